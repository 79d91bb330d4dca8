"""The hyperparameters of the linear method."""

from pydantic import Field

from slutune.methods.base import Params


class LinearParams(Params):
    c: float = Field(default=0.5, gt=0, le=1000)
    """The SVM's inverse regularization strength."""
    noise_copies: int = Field(default=4, ge=0, le=32)
    """The number of noise-injected copies of each reference transcript."""
    max_features: int = Field(default=120_000, ge=10)
    """The maximum number of n-grams. A third are word n-grams, and the rest character n-grams."""
    max_weights: int = Field(default=1_000_000, ge=10)
    """The maximum number of non-zero weights. Those with the largest magnitudes are retained."""
    epochs: int = Field(default=1, ge=1, le=1)
    """The solver runs to convergence in one epoch."""
