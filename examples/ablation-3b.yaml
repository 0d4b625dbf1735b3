# The small model of ERNIE 5.0's ablations, for one 80 GB GPU: 16 layers, top-8 of 64 experts.
# The widths are ours, chosen to give the paper's sizes: about 454M active parameters of 3.2B, embeddings aside.
# The built-in corpus only shows that it runs. Name your own: data.train=/data/corpus train.tokens=250e9

run:
  dir: runs/ablation-3b

data:
  train: builtin:python
  valid_fraction: 0.001

tokenizers:
  text:
    vocab_size: 32768

model:
  layers: 16
  hidden: 1024
  heads: 8
  kv_heads: 4
  experts: 64
  experts_per_token: 8
  expert_width: 1024

train:
  tokens: 1e9
  seq_len: 8192
  global_batch: 32
  micro_batch: 1
  precision: bf16

optimizer:
  lr: 4e-4

schedule:
  warmup_steps: 200

checkpoint:
  every: 1000
  keep: 2
