# RL on word problems for an imported chat model, on one GPU. It has been tested on a tiny model on a CPU only.
#   ernie import baidu/ERNIE-4.5-0.3B-PT models/ernie-0.3b
#   ernie rl examples/gsm8k-rl.yaml data.train=gsm8k-train.jsonl data.valid=gsm8k-valid.jsonl
# A line is {"prompt": "...", "solution": "...", "answer": "72"}. Only hints need the solution.

run:
  dir: runs/gsm8k-rl

model:
  init_from: models/ernie-0.3b

rl:
  group: 8
  max_tokens: 512
  in_flight: 2
  updates: 2
  max_batch: 512
  cache_tokens: 262144  # The sampler shares the GPU with the trainer.
  hints:
    share: 0.5
    decay: 0.5

train:
  steps: 400
  global_batch: 32
  seq_len: 1024
  micro_batch: 8
  valid_every: 25

optimizer:
  lr: 1e-6
  weight_decay: 0

schedule:
  warmup_steps: 10

checkpoint:
  every: 50
  keep: 2
