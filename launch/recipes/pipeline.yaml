# yaml-language-server: $schema=recipe.schema.json
# Qwen3-0.6B stands in for Z-Image's text encoder. Name any other pipeline and student.
# It wants thousands of prompts, so set data.sources.0.path to yours.
task: distill_hidden
model: {name: Qwen/Qwen3-0.6B}
teacher: {pipeline: Tongyi-MAI/Z-Image-Turbo}
data:
  sources:
    - path: data/prompts.txt
  negatives: ["blurry, low quality"]
