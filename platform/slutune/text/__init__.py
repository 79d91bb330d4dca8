"""String transformations: normalization, number spelling and error rates."""
