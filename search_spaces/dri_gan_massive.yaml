# Cross-lingual DRI-GAN at its paper's scale, for GPUs: the hi-te row of its Table 4.
# The paper does not specify checkpoints, layers or pooling, so these follow its English experiment.
name: dri-gan-massive
method: dri-gan
data:
  path: massive
  languages:
    anchor: hi-IN
    positive: te-IN
    targets: [ta-IN, bn-BD, kn-IN, ml-IN]
encoders:
  - {model: BAAI/bge-multilingual-gemma2, layers: 5}
  - {model: google-bert/bert-base-multilingual-cased, pooling: pooler}
  - {model: FacebookAI/xlm-roberta-base, pooling: first}
params:
  lambda: {low: 0.0, high: 0.9}
  tau: {low: 0.05, high: 2, log: true}
  alpha: {low: 0.3, high: 1.0}
  beta: {low: 0.0, high: 1.0}
  margin: [0.2, 0.5, 1.0]
  unsupervised_weight: {low: 0.001, high: 1, log: true}
  teaching: {low: 0.0, high: 1.5}
  fusion: cooccurrence
  width: 768
  batch_size: 1024
  learning_rate: 1e-4
  schedule: constant
  epochs: 100
  patience: 10
search: {trials: 64}
# Each worker needs a 24 GB GPU with bf16, such as an A10G or an L4.
resources: {workers: 2, checkpoint_seconds: 300}
