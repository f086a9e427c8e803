# yaml-language-server: $schema=recipe.schema.json
# A model of about 10,000 parameters on 20 million tokens, streamed half from FineWeb-Edu and half from DCLM-Edu.
task: pretrain
model:
  bpe_size: 1024
  config: {model_type: llama, hidden_size: 8, intermediate_size: 24, num_hidden_layers: 2, num_attention_heads: 2, tie_word_embeddings: true}
data:
  sources:
    - {path: HuggingFaceFW/fineweb-edu, name: sample-10BT, weight: 0.5}
    - {path: HuggingFaceTB/dclm-edu, filter: edu_int_score >= 3, weight: 0.5}
  train_tokens: 20_000_000
  val_tokens: 1_000_000
  max_len: 256
train: {epochs: 1, batch_tokens: 8192, eval_every: 500}
optim: {lr: 1e-2}
