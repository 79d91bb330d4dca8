# MoE-SLU at its paper's scale, for GPUs. The data is SLURP with Google's ASR output.
name: moe-slu-roberta-slurp
method: moe-slu
data:
  # slurp is SpokenCSE's slurp.json, with the full test set. The paper's scores are on the easier
  # subset in slurp_with_oracle_test.json; to compare with them, set data.path=slurp-filtered.
  path: slurp
  columns: {asr: google}
encoders:
  - {model: FacebookAI/roberta-base, max_tokens: 64}
params:
  lambda: {low: 0.1, high: 0.9}
  tau: {low: 0.05, high: 1, log: true}
  gamma: {low: 0.0, high: 4.0}
search: {trials: 32, cohort: 4}
# Each worker needs a 24 GB GPU with bf16, such as an A10G or an L4.
resources: {workers: 2, checkpoint_seconds: 300}
