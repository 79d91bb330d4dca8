# DRI-GAN at its paper's scale, for GPUs. The data is SLURP with Google's ASR output.
# LLaMA-2 is gated: accept its license on Hugging Face, and set HF_TOKEN.
name: dri-gan-slurp-google
method: dri-gan
data:
  # slurp is SpokenCSE's slurp.json, with the full test set. The paper's scores are on the easier
  # subset in slurp_with_oracle_test.json; to compare with them, set data.path=slurp-filtered.
  path: slurp
  columns: {asr: google}
encoders:
  - {model: meta-llama/Llama-2-7b-chat-hf, layers: 5}
  - {model: google-bert/bert-large-uncased, pooling: pooler}
  - {model: FacebookAI/roberta-large, pooling: first}
params:
  lambda: {low: 0.0, high: 0.9}
  tau: {low: 0.05, high: 2, log: true}
  alpha: {low: 0.3, high: 1.0}
  beta: {low: 0.0, high: 1.0}
  margin: [0.2, 0.5, 1.0]
  unsupervised_weight: {low: 0.001, high: 1, log: true}
  teaching: {low: 0.0, high: 1.5}
  fusion: cooccurrence
  width: 1024
  batch_size: 1024
  learning_rate: 1e-4
  schedule: constant
  epochs: 100
  patience: 10
search: {trials: 64}
# Each worker needs a 24 GB GPU with bf16, such as an A10G or an L4.
resources: {workers: 2, checkpoint_seconds: 300}
