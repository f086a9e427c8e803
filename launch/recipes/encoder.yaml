# yaml-language-server: $schema=recipe.schema.json
# A closer stand-in than the defaults give: a LoRA on the student trains with the adapter. On a CPU, that takes hours.
# It trains on the bundled prompts. To add yours: data.sources=FILE
task: distill_hidden
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 64}}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {bundled_prompts: true}
adapter: {token_embeddings: 512, student_lr_scale: 0.4}
