# yaml-language-server: $schema=recipe.schema.json
# All weights of a 0.6B model on a 6 GB card. It needs the optimizer in host memory:
#   launch/run.sh --config zero2_offload launch/recipes/rtx2060_full.yaml
task: sft
model: {name: Qwen/Qwen3-0.6B}
data:
  sources:
    - path: data/chats.jsonl
  max_len: 2048
train: {epochs: 2, batch_tokens: 16384, micro_batch_tokens: 2048, precision: fp16, gradient_checkpointing: true}
optim: {lr: 2e-5}
