task: sft
train:
  steps: 4
  batch_tokens: 256
  precision: fp32
optim:
  lr: 0.01
  warmup_steps: 1
log:
  wandb:
    mode: disabled
model:
  name: model
data:
  sources:
  - path: chats.jsonl
  max_len: 256
  val_size: 2
