# yaml-language-server: $schema=recipe.schema.json
# The student of teacher_answers.yaml answers the prompts itself, and the teacher scores those answers.
# For one more round, set model.name=runs/on_policy/model and another out.
task: distill_logits
model: {name: runs/teacher_answers/model}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct, storage: int8}
answers: {by: student, max_tokens: 256}
data:
  sources:
    - path: data/questions.txt
  max_len: 512
distill: {divergence: reverse_kl}
train: {epochs: 1, batch_tokens: 1024}
optim: {warmup_steps: 2}
