# Text, images, video and speech on one 24 GB GPU, on your own folder. It has never been run on a GPU.
#   ernie train examples/one-gpu.yaml data.train=my-folder/
# Pictures are 256 x 256, and clips have 17 frames. The tokenizers train first, at their default sizes, and their
# teachers need the transformers extra. The model has about 520M parameters, of which 124M are active.

run:
  dir: runs/one-gpu

data:
  train: data/
  valid_fraction: 0.01
  cache_gib: 8

tokenizers:
  text:
    vocab_size: 32768

model:
  layers: 12
  hidden: 768
  heads: 6
  kv_heads: 2
  experts: 32
  experts_per_token: 4
  expert_width: 512
  shared_experts: 1
  mtp_depth: 1

train:
  seq_len: 8192
  global_batch: 16
  micro_batch: 1
  mixture:
    text: 35
    image>text: 8
    text>image: 25
    video>text: 2
    text>video: 20
    audio>text: 4
    text>audio: 6
    interleaved: 15
  valid_sequences: 64

stages:
  - tokens: 2e9
    ramp: [4, 1000]
  - tokens: 3e8
    seq_len: 16384
    global_batch: 8
    schedule: {kind: cosine, warmup_steps: 0}
    bias_speed: 1e-4
    mtp_weight: 0.1

elastic:
  enabled: true

optimizer:
  lr: 6e-4

schedule:
  warmup_steps: 500
  decay_fraction: 0

checkpoint:
  every: 1000
  keep: 2
