# One tiny model for text, images, video and speech, with its three tokenizers. It takes minutes on two CPU cores.
# The text is the running Python's own documentation and source. The media are synthetic: coloured shapes that this
# project draws, and vowel sounds that it synthesises. For your own data, see small.yaml.

run:
  dir: runs/tiny

data:
  train: [builtin:python, builtin:media]
  valid_fraction: 0.04
  media_variants: 6

tokenizers:
  text:
    vocab_size: 1024
    sample_characters: 3e6
  vision:
    stride: 8
    scales: [1, 2, 3, 4]
    bits: [16, 32]
    frames: 9
    fps: 12
    widths: [32, 64]
    blocks: 1
    vit_width: 64
    vit_layers: 1
    steps: 800
    video_steps: 300
    lr: 4e-3
    warmup_steps: 30
    gan_weight: 0
    teacher: null
  audio:
    levels: 2
    codebook_size: 64
    width: 96
    layers: 1
    steps: 700
    global_batch: 8
    lr: 4e-3
    warmup_steps: 30
    crop_frames: 8
    variants: 2
    waveform_share: 0.05
    teacher: null

model:
  layers: 4
  hidden: 128
  heads: 2
  kv_heads: 1
  experts: 16
  experts_per_token: 4
  expert_width: 32
  shared_experts: 1
  rope_base: 1000

train:
  steps: 1200
  seq_len: 512
  global_batch: 4
  micro_batch: 4
  mixture: {text: 22, image>text: 3, text>image: 20, video>text: 11, text>video: 31, audio>text: 10, text>audio: 3}
  bias_speed: 3e-3
  valid_every: 200
  valid_sequences: 32

balance:
  bound: 2    # Captions count as text, whose loss is by far the highest. A wider bound leaves them too little weight.

elastic:
  enabled: true

optimizer:
  lr: 3e-3
  lr_factors: {inputs.vision.merger.slots: 10}    # They tell the frames of a clip apart, and begin near zero.

schedule:
  warmup_steps: 50
  decay_fraction: 0.4
  final_lr_fraction: 0.02

checkpoint:
  every: 400
