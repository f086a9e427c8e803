# yaml-language-server: $schema=recipe.schema.json
# SmolLM2-360M answers bare prompts, and SmolLM2-135M learns its distribution on those answers.
# on_policy.yaml is the round after this one.
task: distill_logits
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct, storage: int8}
answers: {by: teacher, max_tokens: 256}
data:
  sources:
    - path: data/questions.txt
  max_len: 512
train: {epochs: 2, batch_tokens: 1024}
optim: {warmup_steps: 2}
