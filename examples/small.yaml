# One small model for text, images, video and speech, with all its tokenizers, on your own folder:
#   ernie train examples/small.yaml data.train=my-folder/
# It takes under half an hour on a recent CPU. Pictures are 32 x 32, and clips have 9 frames.
# The tokenizers' teachers are downloaded once, and need the transformers extra.

run:
  dir: runs/small

data:
  train: data/
  valid_fraction: 0.05
  media_variants: 32
  mirror_images: true     # Turn it off if captions speak of left and right.

tokenizers:
  text:
    vocab_size: 2048
  vision:
    stride: 4
    scales: [1, 2, 4, 6, 8]
    bits: [8, 16, 32]
    frames: 9
    fps: 12
    widths: [64]
    vit_width: 64
    vit_layers: 1
    steps: 4500
    video_steps: 2000
    lr: 4e-3
    gan_share: 0.3
    scale_dropout: 0.4
    teacher_size: 112
  audio:
    levels: 4
    codebook_size: 128
    width: 192
    layers: 2
    teacher: openai/whisper-tiny
    steps: 3000
    lr: 2e-3
    crop_frames: 10
    variants: 12
    waveform_share: 0.1

model:
  layers: 8
  hidden: 128
  heads: 2
  kv_heads: 1
  experts: 8
  experts_per_token: 2
  expert_width: 64
  shared_experts: 1
  rope_base: 1000

train:
  steps: 3000
  seq_len: 1024
  global_batch: 4
  micro_batch: 4
  mixture:
    text: 12
    image>text: 12
    text>image: 38
    video>text: 2
    text>video: 30
    audio>text: 3
    text>audio: 3
    interleaved: 10
  bias_speed: 3e-3
  valid_every: 500

optimizer:
  lr: 3e-3

schedule:
  warmup_steps: 100
  decay_fraction: 0.4
  final_lr_fraction: 0.02

checkpoint:
  every: 500

# For: ernie refiner train examples/small.yaml data.train=my-folder/
refiner:
  widths: [32]
  blocks: 3
  crop: 24
  crop_frames: 3
  variants: 8
  steps: 2400
  global_batch: 8
  lr: 2e-3
  warmup_steps: 40
