# MoE-SLU at its paper's scale, for GPUs. The data is Phoneme-BERT's TREC6.
name: moe-slu-roberta-trec6
method: moe-slu
data:
  path: trec6
encoders:
  - {model: FacebookAI/roberta-base, max_tokens: 64}
params:
  lambda: {low: 0.1, high: 0.9}
  tau: {low: 0.05, high: 1, log: true}
  gamma: {low: 0.0, high: 4.0}
  batch_size: 64  # The paper's 256 gives too few optimizer steps on this small data set.
  epochs: 20
search: {trials: 32, cohort: 4}
# Each worker needs a 24 GB GPU with bf16, such as an A10G or an L4.
resources: {workers: 2, checkpoint_seconds: 300}
