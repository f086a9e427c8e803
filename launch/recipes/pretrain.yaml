# yaml-language-server: $schema=recipe.schema.json
# A tokenizer and a small Llama from scratch, with no network. The sample is tiny: set data.sources.0.path to your text.
task: pretrain
model:
  bpe_size: 512
  config: {model_type: llama, hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 4, tie_word_embeddings: true}
data:
  sources:
    - path: data/text.txt
  max_len: 64
  probes:
    mill: The miller
train: {steps: 60, batch_tokens: 512, eval_every: 20}
optim: {lr: 3e-3, warmup_steps: 10}
log: {probe_tokens: 32}
