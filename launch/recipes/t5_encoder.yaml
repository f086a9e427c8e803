# yaml-language-server: $schema=recipe.schema.json
# flan-t5-small's encoder stands in for flan-t5-base's.
# For the T5 of a diffusers pipeline, start from pipeline.yaml.
task: distill_hidden
model: {name: google/flan-t5-small}
teacher: {name: google/flan-t5-base}
data:
  sources:
    - path: data/prompts.txt
adapter: {layers: [2, 4, 6, 8], width: 1024, token_embeddings: 512}
train: {steps: 750, batch_tokens: 512}
optim: {decay_steps: 400}
# The last steps also train through the teacher's decoder. On a CPU, they take most of the time.
downstream: {steps: 140, weight: 4}
