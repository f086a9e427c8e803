# yaml-language-server: $schema=recipe.schema.json
# Qwen3-0.6B stands in for Z-Image's text encoder. Name any other pipeline and student.
# It trains on the bundled prompts. To add those that made your own pictures: data.sources=ComfyUI/output
task: distill_hidden
# A LoRA on the student gives the closest fit. `model.lora=null` freezes the student, which is far quicker on a CPU.
model: {name: Qwen/Qwen3-0.6B, lora: {rank: 64}}
teacher: {pipeline: Tongyi-MAI/Z-Image-Turbo}
data:
  negatives: ["blurry, low quality"]
adapter: {student_lr_scale: 0.4}
