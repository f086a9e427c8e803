task: sft
out: runs/sft
cache_dir: cache
seed: 0
model:
  name: model
  subfolder: null
  revision: null
  tokenizer: null
  quantize: null
  trust_remote_code: false
  config: null
  special_tokens: {}
  bpe_size: null
  lora: null
  vocab_map: null
teacher:
  name: null
  subfolder: null
  revision: null
  tokenizer: null
  quantize: null
  trust_remote_code: false
  layers:
  - -1
  precision: auto
  storage: bf16
  padding: none
  cache: null
  batch_size: null
  batch_tokens: null
  shard_size: null
  max_memory: null
data:
  sources:
  - path: chats.jsonl
    name: null
    split: null
    revision: null
    weight: null
    columns: {}
    filter: null
    txt: auto
  max_len: 256
  val_size: 2
  seed: 0
  limit: null
  bad_records: error
  template: null
  negatives: []
  special_rate: 0.02
  probes: {}
  chat_template: null
  overlong: skip
  train_tokens: null
  val_tokens: null
  mix_by: tokens
adapter:
  layers: []
  width: 2048
  dropout: 0.1
  attention_blocks: 0
  mse_weight: 1.0
  cosine_weight: 0.1
  ridge_tokens: 65536
  train_student: false
  student_lr_scale: 0.2
  cache_features: auto
distill:
  data: chats
  divergence: forward_kl
  temperature: 1.0
  ce_weight: 0.0
train:
  steps: 4
  epochs: null
  batch_tokens: 256
  micro_batch_tokens: 256
  precision: fp32
  loss_scale: 65536.0
  gradient_checkpointing: false
  max_memory: null
  packing: true
  threads: 1
  deterministic: false
  eval_every: 100
  stop_at: 2
optim:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  clip: 1.0
  schedule: wsd
  warmup_steps: 1
  decay_steps: null
guard:
  spike_factor: null
  max_skips: 10
checkpoint:
  every: 100
  minutes: 30.0
  keep: 2
  resume_from: null
  allow_changes: false
log:
  every: 10
  probe_tokens: 128
  wandb:
    mode: disabled
    project: stillhouse
    entity: null
    name: null
    group: null
    tags: []
