# A model of over a trillion parameters on four modalities, with the paper's layout and its three stages.
# The paper gives no dimensions: these, the stages' lengths, the mixture and CP's degrees are ours.
# It has been planned and traced, never trained. docs/parallelism.md says how to run it.
#   ernie plan examples/trillion.yaml --gpus 3072

run:
  dir: runs/trillion

data:
  train: /data/prepared
  valid_fraction: 0.00001

# Train these beforehand, with `ernie tokenizer train`.
tokenizers:
  text: {vocab_size: 131072}
  vision: {bits: [16, 32]}
  audio: {levels: 8}

model:
  layers: 47                          # The last of the 24 stages has one layer fewer, and the heads.
  hidden: 8192
  heads: 64
  kv_heads: 8
  experts: 512
  experts_per_token: 8
  expert_width: 2048
  shared_experts: 1
  dense_layers: 1
  mtp_depth: 1
  tie_embeddings: false
  init_std: 0.006

parallel: {tp: 4, pp: 12, vp: 2, ep: 64}

memory:
  fp8_activations: true

train:
  seq_len: 8192
  global_batch: 6836                  # 56M tokens
  precision: fp8
  bias_speed: 1e-4
  mtp_weight: 0.3
  mixture: {text: 72, image>text: 2, text>image: 12, video>text: 0.5, text>video: 9, audio>text: 2, text>audio: 2, interleaved: 0.5}

optimizer:
  lr: 1e-4

schedule:
  warmup_steps: 2000
  decay_fraction: 0

elastic:
  enabled: true

stages:
  - tokens: 1e12
    ramp: [1709, 5000]                # From 14M tokens, over 5,000 steps.
  - tokens: 2e11
    seq_len: 32768
    global_batch: 1709
    schedule: {kind: cosine, warmup_steps: 0, final_lr_fraction: 0.1}
    bias_speed: 1e-5
    mtp_weight: 0.1
    parallel: {tp: 4, pp: 12, vp: 2, cp: 4, ep: 64}
  - tokens: 5e10                      # Under 12,288 GPUs, see whether the planner adds memory.recompute.
    seq_len: 131072
    global_batch: 427
    parallel: {tp: 4, pp: 12, vp: 2, cp: 8, ep: 64}

checkpoint:
  every: 250
  keep: 3
