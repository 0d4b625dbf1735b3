run:
  dir: run
  seed: 0
  device: cpu
  timeout_minutes: 10.0
  resume_from: null
data:
  train:
  - path: text.jsonl
    weight: null
    name: null
    direction: both
  valid: []
  valid_fraction: 0.0
  text_key: text
  dropout_variants: 1
  media_variants: 1
  mirror_images: false
  bit_flips: 0.3
  hidden_frames: 0.1
  prompt_dropout: 0.1
  voice_dropout: 0.1
  max_damaged: 0.01
  cache_gib: 1.0
  cache_dir: null
tokenizers:
  text:
    path: null
    vocab_size: 270
    sample_characters: 30000000
    phrase_length: 4
    dropout: null
  audio:
    path: null
    levels: 1
    codebook_size: 4
    code_width: 2
    width: 4
    layers: 1
    phase_iterations: 16
    steps: 1
    global_batch: 1
    lr: 0.001
    warmup_steps: 100
    decay_fraction: 0.5
    checkpoint_every: 500
    valid_every: 500
    valid_items: 256
    crop_frames: 4
    variants: 16
    teacher: null
    teacher_weight: 3.0
    waveform_share: 0.75
    gan_weight: 0.0
    level_dropout: 0.3
  vision:
    path: null
    stride: 2
    scales:
    - 1
    - 2
    bits:
    - 4
    frames: 1
    fps: 8.0
    widths:
    - 4
    blocks: 1
    vit_width: 32
    vit_layers: 1
    steps: 1
    global_batch: 1
    lr: 0.001
    warmup_steps: 100
    decay_fraction: 0.5
    checkpoint_every: 500
    valid_every: 500
    valid_items: 256
    video_steps: 5000
    teacher: null
    teacher_size: 224
    teacher_weight: 0.1
    gan_weight: 0.0
    gan_share: 0.5
    commitment_weight: 0.02
    entropy_weight: 0.01
    scale_dropout: 0.3
    bit_noise: 0.15
model:
  layers: 1
  hidden: 4
  heads: 1
  kv_heads: 1
  head_dim: 16
  experts: 2
  experts_per_token: 2
  expert_width: 4
  shared_experts: 0
  dense_layers: 0
  dense_width: 8
  mtp_depth: 0
  tie_embeddings: true
  rope_base: 1000000.0
  rope_scaling: null
  norm_eps: 1.0e-05
  init_std: 0.5
  frame_window: 4
  init_from: null
train:
  steps: 3
  tokens: null
  stop_at: null
  stop_after_minutes: null
  skip_steps: []
  max_skipped: 4
  seq_len: 32
  global_batch: 2
  ramp: null
  micro_batch: 1
  mixture: null
  precision: fp32
  bias_speed: 0.001
  mtp_weight: 0.3
  vision_switches: null
  freeze: []
  valid_every: 500
  valid_sequences: 256
parallel:
  tp: 1
  pp: 1
  vp: 1
  cp: 1
  ep: 1
  stage_layers: null
  ranks_per_node: null
memory:
  fp8_activations: false
  recompute: none
  offload: true
  budget_gib: null
  expert_rows: null
  loss_rows: 32768
  expandable_segments: true
optimizer:
  lr: 0.01
  lr_factors: {}
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  weight_decay: 0.1
  clip: 1.0
schedule:
  kind: wsd
  warmup_steps: 1
  decay_fraction: 0.2
  final_lr_fraction: 0.1
stages: []
balance:
  decay: 0.98
  bound: 4.0
elastic:
  enabled: false
  depth_chance: 0.25
  least_depth: 0.5
  width_chance: 0.2
  width: 0.5
  sparsity_chance: 0.2
checkpoint:
  every: 500
  keep: 3
  keep_every: null
  timeout_minutes: 60.0
logging:
  tensorboard: false
  wandb_project: null
  profile_steps: null
refiner:
  steps: 2
  global_batch: 1
  lr: 0.0005
  warmup_steps: 0
  decay_fraction: 0.5
  checkpoint_every: 1
  valid_every: 500
  valid_items: 256
  factor: 2
  widths:
  - 4
  blocks: 1
  crop: 64
  crop_frames: 5
  variants: 16
  sampling_steps: 2
  temperature: 0.5
services:
  vision: []
  audio: []
  token_file: null
  ca_file: null
  timeout: 120.0
  patience: 60.0
serve:
  modality: null
  device: null
  host: 127.0.0.1
  port: 7411
  token_file: null
  cert_file: null
  key_file: null
  max_mib: 64
  max_items: 64
  max_requests: 64
