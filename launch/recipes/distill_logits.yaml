# yaml-language-server: $schema=recipe.schema.json
# SmolLM2-135M learns SmolLM2-360M's whole next-token distribution on chats.
task: distill_logits
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct, storage: int8}
data:
  sources:
    - path: data/chats.jsonl
  max_len: 512
  probes:
    sky: Why is the sky blue?
distill: {temperature: 1.0, ce_weight: 0.0}
train: {epochs: 2, batch_tokens: 512}
optim: {warmup_steps: 2}
