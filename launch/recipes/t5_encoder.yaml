# yaml-language-server: $schema=recipe.schema.json
# flan-t5-small's encoder stands in for flan-t5-base's. For the T5 of a diffusers pipeline, start from pipeline.yaml.
# It trains on the bundled prompts, and on any that you name in data.sources.
task: distill_hidden
model: {name: google/flan-t5-small}
teacher: {name: google/flan-t5-base}
data: {bundled_prompts: true, max_len: 512}
# A student that trains has attention of its own, so the adapter needs none.
adapter:
  train_student: layers
  layers: [2, 4, 6, 8]
  width: 1024
  attention_blocks: 0
  token_embeddings: 512
  dropout: 0.02
# The last steps also train through the teacher's decoder. On a CPU, that takes a third of the time.
downstream: {steps: 70, weight: 4}
