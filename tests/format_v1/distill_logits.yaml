task: distill_logits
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
  lora:
    rank: 1
    targets:
    - v_proj
teacher:
  name: model
  precision: fp32
  storage: int8
data:
  sources:
  - path: chats.jsonl
  max_len: 256
  val_size: 2
distill:
  ce_weight: 0.5
