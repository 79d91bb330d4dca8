# MoE-SLU on a small encoder with short pre-training, for two CPU cores.
# To use other data, pass --set data.path=PATH.
name: moe-slu-small
method: moe-slu
data:
  path: sample
encoders:
  - {model: sentence-transformers/all-MiniLM-L6-v2, max_tokens: 64}
tagger: {function_words: english}
params:
  lambda: {low: 0.2, high: 1.0}
  tau: {low: 0.05, high: 0.5, log: true}
  gamma: {low: 0.0, high: 4.0}
  pooling: mean  # The pooling that this encoder was trained with.
  pretrain_steps: 80
  pretrain_batch_size: 48
  epochs: 4
  batch_size: 32
  learning_rate: 2e-4
  head_learning_rate: 1e-3
search:
  trials: 8
  objective: accuracy
  seed: 0
  verdict: {top: 1, rates: 2}
