task: pretrain
train:
  steps: 4
  batch_tokens: 256
  precision: fp32
optim:
  name: muon
  lr: 0.01
  warmup_steps: 1
log:
  wandb:
    mode: disabled
model:
  name: model
data:
  sources:
  - path: prompts.txt
  max_len: 16
