# Train on from ERNIE-4.5-21B-A3B on eight 80 GB GPUs. It has been tested on a shrunken copy of that model only.
#   ernie import baidu/ERNIE-4.5-21B-A3B-PT models/ernie-21b
#   torchrun --standalone --nproc-per-node 8 -m megatron_ernie train examples/continue-21b.yaml data.train=/data/corpus

run:
  dir: runs/continue-21b

model:
  init_from: models/ernie-21b

data:
  valid_fraction: 0.001

# By count, a rank then holds about 54 GiB of weights, gradients and optimizer state.
parallel:
  ep: 8

train:
  tokens: 2e9
  seq_len: 4096
  global_batch: 256
  micro_batch: 1
  precision: bf16
  bias_speed: 1e-5
  mtp_weight: 0.1

optimizer:
  lr: 2e-5

schedule:
  kind: cosine
  warmup_steps: 100

checkpoint:
  every: 250
  keep: 2
