"""Selects the trials to run and to prune, and records them in an Optuna study."""
