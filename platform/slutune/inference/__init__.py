"""Pre- and post-processing around a `Predictor`. It imports neither torch nor Ray."""
