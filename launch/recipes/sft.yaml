# yaml-language-server: $schema=recipe.schema.json
# Fine-tuning on chats. Add model.lora.rank=16 for a LoRA.
task: sft
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  sources:
    - path: data/chats.jsonl
      # columns: {prompt: question, completion: answer}
  max_len: 512
  probes:
    sky: Why is the sky blue?
train: {epochs: 2, batch_tokens: 512}
optim: {warmup_steps: 2}
