data:
  train: tasks.jsonl
logging:
  tensorboard: false
model:
  init_from: run
optimizer:
  eps: 1.0e-05
  lr: 0.01
rl:
  group: 2
  max_tokens: 2
  valid_samples: 1
  workers: 1
run:
  device: cpu
  dir: rl
schedule:
  warmup_steps: 1
train:
  global_batch: 2
  precision: fp32
  seq_len: 32
  steps: 2
