# From nothing to SFT, and on to RL, on synthetic arithmetic. It takes a few minutes on two CPU cores.
#   ernie rl examples/tiny-rl.yaml
# To validate on your own problems, which the synthetic ones then leave out: data.valid=problems.jsonl

run:
  dir: runs/tiny-rl

data:
  train: builtin:arithmetic
  valid: builtin:arithmetic

tokenizers:
  text:
    vocab_size: 276  # Just enough for one token a character.
    dropout: 0

model:
  layers: 3
  dense_layers: 3
  hidden: 96
  heads: 3
  kv_heads: 3
  dense_width: 256

sft:  # Its rate decays to 0, so that what RL adds is not what a decay would have.
  steps: 800
  global_batch: 9
  lr: 3e-3

rl:
  group: 8
  max_tokens: 40
  wpsm:
    entropy: 0.03  # Most tokens here only copy a number, so every response is far below the default.

train:
  steps: 400
  global_batch: 32
  seq_len: 128
  micro_batch: 32
  precision: fp32
  valid_every: 100
  valid_sequences: null

optimizer:
  lr: 4e-4
  weight_decay: 0

schedule:
  kind: cosine
  warmup_steps: 20
  final_lr_fraction: 0

checkpoint:
  every: 200
