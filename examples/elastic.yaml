# The size of the elastic ablations in docs/elastic.md. One training takes about two minutes on one CPU core.
# python examples/elastic_ablations.py examples/elastic.yaml data.train=my-corpus/

run:
  dir: runs/elastic

data:
  train: builtin:python
  valid_fraction: 0.05

tokenizers:
  text:
    vocab_size: 1024

model:
  layers: 4
  hidden: 96
  heads: 3
  kv_heads: 1
  experts: 16
  experts_per_token: 4
  expert_width: 32

train:
  steps: 3300
  seq_len: 128
  global_batch: 8
  micro_batch: 8
  bias_speed: 3e-3
  valid_every: 1100
  valid_sequences: null

optimizer:
  lr: 3e-3

schedule:
  kind: cosine

elastic:
  enabled: true

checkpoint:
  every: 1100
