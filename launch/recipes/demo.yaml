# What runs when there are no arguments: SmolLM2-135M and an adapter learn to stand in for SmolLM2-360M.
task: distill_hidden
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  sources:
    - path: data/prompts.txt
  val_size: 32
  negatives: ["blurry, low quality, watermark"]
  probes:
    short: a heron in the reeds
    long: an old tram climbing a steep street at dusk, its windows lit, painted in thick oils
train: {steps: 100, eval_every: 50}
