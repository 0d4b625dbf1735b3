data:
  dropout_variants: 1
  media_variants: 1
  train: text.jsonl
logging:
  tensorboard: false
model:
  dense_layers: 0
  expert_width: 4
  experts: 2
  experts_per_token: 2
  head_dim: 16
  heads: 1
  hidden: 4
  init_std: 0.5
  kv_heads: 1
  layers: 1
  mtp_depth: 0
  shared_experts: 0
optimizer:
  eps: 1.0e-05
  lr: 0.01
refiner:
  blocks: 1
  checkpoint_every: 1
  global_batch: 1
  steps: 2
  warmup_steps: 0
  widths:
  - 4
run:
  device: cpu
  dir: run
schedule:
  warmup_steps: 1
tokenizers:
  audio:
    code_width: 2
    codebook_size: 4
    crop_frames: 4
    gan_weight: 0
    global_batch: 1
    layers: 1
    levels: 1
    steps: 1
    teacher: null
    width: 4
  text:
    vocab_size: 270
  vision:
    bits:
    - 4
    blocks: 1
    frames: 1
    gan_weight: 0
    global_batch: 1
    scales:
    - 1
    - 2
    steps: 1
    stride: 2
    teacher: null
    vit_layers: 1
    vit_width: 32
    widths:
    - 4
train:
  global_batch: 2
  precision: fp32
  seq_len: 32
  steps: 3
