# yaml-language-server: $schema=recipe.schema.json
# A closer stand-in than the defaults give: the adapter has attention, and trains for longer.
# It wants thousands of prompts, so set data.sources.0.path to yours. On a GPU, try model.lora.rank=16 too.
task: distill_hidden
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  sources:
    - path: data/prompts.txt
adapter: {attention_blocks: 1}
train: {steps: 1200, eval_every: 200}
optim: {lr: 1.5e-3, warmup_steps: 30, decay_steps: 720}
