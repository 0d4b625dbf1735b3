# A small text model on the running Python's own documentation and source. It takes a minute or two on two CPU cores.
# For your own text: ernie train examples/tiny-text.yaml data.train=my-corpus/ run.dir=runs/mine

run:
  dir: runs/tiny-text

data:
  train: builtin:python
  valid_fraction: 0.03

tokenizers:
  text:
    vocab_size: 4096

model:
  layers: 4
  hidden: 128
  heads: 2
  kv_heads: 1
  experts: 16
  experts_per_token: 2
  expert_width: 64
  shared_experts: 1
  mtp_depth: 1

train:
  steps: 800
  seq_len: 256
  global_batch: 8
  micro_batch: 8
  bias_speed: 3e-3
  valid_every: 200

optimizer:
  lr: 3e-3

schedule:
  warmup_steps: 50

checkpoint:
  every: 200
