"""Noise injection: simulated ASR errors in training texts. No module here imports torch."""
