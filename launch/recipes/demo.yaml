# yaml-language-server: $schema=recipe.schema.json
# What runs when there are no arguments: SmolLM2-135M and an adapter learn to stand in for SmolLM2-360M.
task: distill_hidden
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  sources:
    - path: data/prompts.txt
  val_size: 48
  negatives: ["blurry, low quality, watermark"]
  probes:
    short: a heron in the reeds
    long: an old tram climbing a steep street at dusk, its windows lit, painted in thick oils
# The sample has only 7,500 tokens, so the adapter is smaller than the default, and has more dropout.
adapter: {layers: [10, 20, 30], width: 1024, dropout: 0.2}
train: {steps: 150, eval_every: 50}
optim: {lr: 2e-3, decay_steps: 75}
