# yaml-language-server: $schema=recipe.schema.json
# A closer stand-in than the defaults give: a LoRA on the student trains with the adapter. On a CPU, that takes hours.
# It wants thousands of prompts, so set data.sources.0.path to yours.
task: distill_hidden
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 64}}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  sources:
    - path: data/prompts.txt
adapter: {token_embeddings: 512, student_lr_scale: 0.4}
train: {steps: 2700, batch_tokens: 512, eval_every: 200}
optim: {decay_steps: 1750}
