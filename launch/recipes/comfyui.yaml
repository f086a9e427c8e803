# yaml-language-server: $schema=recipe.schema.json
# A student for a text encoder in ComfyUI. Name your model's pipeline, and your encoder's file:
#   teacher.pipeline=PIPELINE teacher.weights=ComfyUI/models/text_encoders/FILE
# It trains on the bundled prompts. To add those that made your own pictures: data.sources=ComfyUI/output
# The student is chosen to suit the encoder. To choose it yourself: model.name=NAME
task: distill_hidden
teacher: {pipeline: black-forest-labs/FLUX.1-schnell}
data:
  comfyui: true
  negatives: ["blurry, low quality"]
adapter: {train_student: layers, width: 1024, token_embeddings: 256, dropout: 0.02}
