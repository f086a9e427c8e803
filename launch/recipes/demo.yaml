# yaml-language-server: $schema=recipe.schema.json
# What runs when there are no arguments: flan-t5-small's encoder learns to stand in for flan-t5-base's.
# At the end, flan-t5-base's own decoder asks a question about each probe, once from either encoder.
task: distill_hidden
model: {name: google/flan-t5-small}
teacher: {name: google/flan-t5-base}
data:
  sources:
    - path: data/prompts.txt
  template: "Ask a question about this picture: {prompt}"
  val_size: 48
  probes:
    fox: a fox asleep under a pine tree in the snow
    baker: a baker pulling fresh bread out of a stone oven
    kite: two children flying a red kite on a windy beach
    tram: an old tram climbing a steep street at dusk, its windows lit, painted in thick oils
# The sample is small, so the adapter is smaller than the default, and has more dropout.
adapter: {layers: [4, 6, 8], width: 512, attention_blocks: 0, token_embeddings: 128, dropout: 0.2}
train: {steps: 300, eval_every: 150}
optim: {lr: 2e-3, warmup_steps: 10, decay_steps: 150}
log: {decode_probes: true, probe_tokens: 24}
