# yaml-language-server: $schema=recipe.schema.json
# flan-t5-small's encoder stands in for flan-t5-base's. For the T5 of a diffusers pipeline, start from pipeline.yaml.
# It trains on the bundled prompts. To add yours: data.sources=FILE
task: distill_hidden
model: {name: google/flan-t5-small}
teacher: {name: google/flan-t5-base}
data: {bundled_prompts: true}
# A student that trains has attention of its own, so the adapter needs none.
adapter:
  train_student: layers
  layers: [2, 4, 6, 8]
  width: 1024
  attention_blocks: 0
  token_embeddings: 512
  dropout: 0.02
# The last fifth of the steps also train through the teacher's decoder, and are far slower than the others.
downstream: {weight: 4}
