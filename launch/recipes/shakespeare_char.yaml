# yaml-language-server: $schema=recipe.schema.json
# The budget of nanoGPT's CPU example: tinyshakespeare by character, a context of 64, 2,000 steps of 768 tokens.
# The source is a folder with that example's train.bin and val.bin.
task: pretrain
model:
  config: {model_type: llama, vocab_size: 65, hidden_size: 128, intermediate_size: 368, num_hidden_layers: 4, num_attention_heads: 4, tie_word_embeddings: false}
data:
  sources:
    - path: data/shakespeare_char
  max_len: 64
train: {steps: 2000, batch_tokens: 768, eval_every: 500}
optim: {name: muon, lr: 3e-3, warmup_steps: 50, decay_steps: 1600, weight_decay: 0.1}
log: {every: 100}
