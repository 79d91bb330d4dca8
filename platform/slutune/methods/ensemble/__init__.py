"""Selects, weights and packages an ensemble of trained models. No module here imports torch."""
