# DRI-GAN on three small frozen encoders, for two CPU cores.
# To use other data, pass --set data.path=PATH.
name: dri-gan-small
method: dri-gan
data:
  path: sample
encoders:
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, layers: 5}
  - sentence-transformers/all-MiniLM-L6-v2
  - distilbert/distilroberta-base
params:
  lambda: {low: 0.0, high: 0.9}
  tau: {low: 0.05, high: 2, log: true}
  alpha: {low: 0.3, high: 1.0}
  beta: {low: 0.0, high: 1.0}
  margin: [0.2, 0.5, 1.0]
  unsupervised_weight: {low: 0.001, high: 1, log: true}
  teaching: {low: 0.0, high: 1.5}
  learning_rate: {low: 3e-4, high: 3e-3, log: true}
  epochs: 12
search: {trials: 32, objective: accuracy, seed: 0}
