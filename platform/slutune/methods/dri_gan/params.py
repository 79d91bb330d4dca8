"""DRI-GAN's hyperparameters. The equation numbers and the symbols λ, τ, α and β are the paper's."""

from typing import Literal

from pydantic import Field

from slutune.methods.base import Params

FusionForm = Literal["standardised", "cooccurrence", "concatenation"]


class DriGanParams(Params):
    lambda_: float = Field(default=0.5, ge=0, le=1, alias="lambda")
    """The weight of the triplet loss in the discriminator's loss (eq. 2)."""
    tau: float = Field(default=0.5, gt=0)
    """The slope of the co-occurrence block's tanh (eq. 11)."""
    alpha: float = Field(default=0.7, ge=0, le=1)
    """The weight of the ASR hypotheses in the supervised and unsupervised losses (eq. 3)."""
    beta: float = Field(default=0.7, ge=0, le=1)
    """The weight of the ASR hypotheses in the feature matching loss (eq. 8)."""
    margin: float = Field(default=1.0, ge=0, le=2)
    """The margin of the triplet loss, in cosine distance (eq. 1)."""
    unsupervised_weight: float = Field(default=1.0, ge=0)
    """The weight of the unsupervised loss (eq. 6) in the discriminator's loss."""
    teaching: float = Field(default=0.0, ge=0)
    """The weight of a consistency loss between the predictions for the ASR hypothesis and for the
    reference. The paper has no such loss."""

    gan: bool = True
    """If false, only the discriminator is trained, with the supervised loss."""
    inputs: Literal["both", "asr", "text"] = "both"
    """The text columns that provide the real samples."""
    noise_copies: int = Field(default=0, ge=0, le=32)
    """The number of noise-injected copies of each reference. In each step, a row's ASR input is
    sampled from them and its hypotheses. The paper has no such copies."""
    fusion: FusionForm = "standardised"

    width: int = Field(default=512, ge=1)
    """The width of the hidden layers of both networks."""
    noise_size: int = Field(default=400, ge=1)
    """The dimension of the generator's input."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    learning_rate: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    max_grad_norm: float | None = Field(default=None, gt=0)
    """The threshold of gradient clipping for each network. None disables it."""
