# A first sweep, sized for two CPU cores: all three methods on the bundled sample.
name: quickstart
data:
  path: sample
candidates:
  - {method: linear}
  - name: gan
    method: dri-gan
    encoders:
      - {model: sentence-transformers/all-MiniLM-L6-v2, layers: 2}
    params:
      lambda: {low: 0.0, high: 0.9}
      tau: {low: 0.05, high: 2, log: true}
      alpha: {low: 0.3, high: 1.0}
      beta: {low: 0.0, high: 1.0}
      margin: [0.2, 0.5, 1.0]
      unsupervised_weight: {low: 0.001, high: 1, log: true}
      teaching: {low: 0.0, high: 1.5}
      width: 256
      epochs: 12
      batch_size: 128
      learning_rate: 2e-3
  - name: moe
    method: moe-slu
    encoders:
      - {model: sentence-transformers/all-MiniLM-L6-v2, max_tokens: 64}
    params:
      fine_tuning: consistency
      noise_views: 0
      gamma: {low: 0.0, high: 4.0}
      pretrain_steps: 0
      pooling: mean
      epochs: 4
      batch_size: 32
      learning_rate: 2e-4
      head_learning_rate: 1e-3
search: {trials: 12, minutes: 2.5, objective: accuracy, seed: 0}
