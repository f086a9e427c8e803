task: distill_hidden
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
teacher:
  name: model
  precision: fp32
data:
  sources:
  - path: prompts.txt
  max_len: 256
  val_size: 2
adapter:
  width: 4
  dropout: 0
