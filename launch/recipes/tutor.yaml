# yaml-language-server: $schema=recipe.schema.json
# A teacher in llama.cpp answers word problems, and SmolLM2-135M learns the answers that are right.
# Start the teacher first: llama-server -m FILE.gguf
task: sft
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher:
  url: http://127.0.0.1:8080/v1
  name: SmolLM2-1.7B-Instruct  # stored answers count by this name, so change it with the model
answers:
  system: Answer in one line, which ends with the result.
  check: last_number
  temperature: 0.7
  max_tokens: 96
data:
  sources:
    - path: data/word_problems.jsonl
  val_size: 200
  max_len: 512
train: {epochs: 3, batch_tokens: 1024}
optim: {lr: 2.0e-4}
