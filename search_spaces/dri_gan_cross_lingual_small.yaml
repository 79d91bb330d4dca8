# DRI-GAN on two CPU cores: trained on Hindi and Telugu, evaluated zero-shot on four languages.
name: dri-gan-cross-lingual-small
method: dri-gan
data:
  path: massive
  languages:
    anchor: hi-IN
    positive: te-IN
    targets: [ta-IN, bn-BD, kn-IN, ml-IN]
encoders:
  # LaBSE is 1.9 GB and supports all six languages.
  - {model: sentence-transformers/LaBSE, layers: 2, pooling: first}
params:
  lambda: {low: 0.0, high: 0.9}
  tau: {low: 0.05, high: 2, log: true}
  alpha: {low: 0.3, high: 1.0}
  beta: {low: 0.0, high: 1.0}
  margin: [0.2, 0.5, 1.0]
  unsupervised_weight: {low: 0.001, high: 1, log: true}
  teaching: {low: 0.0, high: 1.5}
  width: 256
  epochs: 8
  batch_size: 256
  learning_rate: 2e-3
search: {trials: 16, objective: accuracy, seed: 0}
