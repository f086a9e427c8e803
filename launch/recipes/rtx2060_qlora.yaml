# yaml-language-server: $schema=recipe.schema.json
# A LoRA over 4-bit weights on a 6 GB card. It needs bitsandbytes, and no DeepSpeed:
#   launch/run.sh --config single_gpu launch/recipes/rtx2060_qlora.yaml
task: sft
model:
  name: Qwen/Qwen3-4B
  quantize: 4bit
  lora: {rank: 16}
data:
  sources:
    - path: data/chats.jsonl
  max_len: 2048
train: {epochs: 2, batch_tokens: 8192, precision: fp16}
optim: {name: adamw_8bit, lr: 2e-4}
