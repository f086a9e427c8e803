# yaml-language-server: $schema=recipe.schema.json
# flan-t5-small's encoder stands in for flan-t5-base's.
# For the T5 of a diffusers pipeline, start from pipeline.yaml.
task: distill_hidden
model: {name: google/flan-t5-small}
teacher: {name: google/flan-t5-base}
data:
  sources:
    - path: data/prompts.txt
adapter: {attention_blocks: 1, layers: [2, 4, 6, 8], width: 1024}
train: {steps: 400}
optim: {decay_steps: 200}
