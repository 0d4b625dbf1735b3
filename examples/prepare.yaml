# Cleans and tokenizes the running Python's own documentation and source, in seconds.
# For your own data: ernie data prepare examples/prepare.yaml data.train=my-corpus/ prepare.out=prepared/mine
# Then train on it:  ernie train examples/tiny-text.yaml data.train=prepared/mine run.dir=runs/mine

data:
  train: builtin:python

# Media need trained tokenizers. To take all of a run's: `tokenizers: runs/small`.
tokenizers:
  text:
    vocab_size: 4096

prepare:
  out: runs/prepared
  # These three run by default. To turn one off: prepare.duplicates=false
  heuristics:
    min_letters: 6
  media_size:
    min_side: 16
  duplicates:
    similarity: 0.5
  decontamination:
    benchmarks: [] # Files of texts or tasks, such as [gsm8k-test.jsonl, mmlu/].
  # classifier:
  #   model: my-org/safety-classifier
  #   label: toxic
  #   remove: above
  #   threshold: 0.8
