"""Scores predictions and defines the objective. Every metric is a fraction."""
