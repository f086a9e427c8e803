# The closest stand-in: the student is trained too, through a LoRA, and the adapter has attention.
# It wants thousands of prompts: set data.sources.0.path to yours.
task: distill_hidden
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  sources:
    - path: data/prompts.txt
adapter: {attention_blocks: 2}
train: {steps: 1500, eval_every: 250}
