"""The parameters of MoE-SLU. The equation numbers and the symbols λ, τ and γ follow the paper."""

from typing import Literal

from pydantic import Field

from slutune.methods.base import Params

EDIT_NAMES = ("repeat", "delete", "swap")
ASR_OR_NOISE_VIEW = "asr_or_noise"
"""The ASR hypothesis, or a noise-injected reference for a row that has none."""
ADAM_BETAS = (0.9, 0.98)


class MoeSluParams(Params):
    lambda_: float = Field(default=0.4, ge=0, le=1, alias="lambda")
    """The weight of the contrastive loss in pre-training. The MLM loss has 1 − λ (eq. 5)."""
    tau: float = Field(default=0.2, gt=0)
    """The contrastive temperature (eq. 1)."""
    gamma: float = Field(default=2.0, ge=0)
    """The weight of the Jensen-Shannon terms (eq. 12)."""

    pooling: Literal["first", "mean"] = "first"
    """How token states become a text embedding. Sentence encoders are trained with the mean."""

    repeat: bool = True
    delete: bool = True
    swap: bool = True
    edit_rate: float = Field(default=0.1, gt=0, le=1)
    """The fraction of words to repeat or delete, with a minimum of one word."""
    substitute: bool = False
    """Not in the paper: inject ASR errors into the edited views, and add a loss term for them."""

    pretrain_steps: int = Field(default=10_000, ge=0)
    pretrain_batch_size: int = Field(default=128, ge=1)
    pretrain_learning_rate: float = Field(default=5e-5, gt=0)
    mask_rate: float = Field(default=0.15, gt=0, lt=1)
    generated_pairs: Literal["ignore", "negative", "positive"] = "ignore"
    """How eq. 1 treats two generated views of one row. The paper's text implies "negative"."""

    fine_tuning: Literal["mixture", "asr", "plain", "consistency"] = "mixture"
    """The paper's mixture, or cross-entropy on the ASR hypothesis only ("asr") or on both the
    hypothesis and the reference ("plain"). "consistency", which is not in the paper, adds
    `noise_views` to those two, and γ times the Jensen-Shannon divergence of all views."""
    noise_views: int = Field(default=3, ge=0, le=16)
    """The number of noise-injected copies of the reference in "consistency" fine-tuning."""
    slots: bool = True
    copy_slots: bool = True

    epochs: int = Field(default=10, ge=1)
    patience: int | None = Field(default=3, ge=1)
    warmup: float = Field(default=0.1, ge=0, lt=1)
    learning_rate: float = Field(default=5e-5, gt=0)
    head_learning_rate: float = Field(default=3e-4, gt=0)
    """The learning rate of the newly initialized intent heads, gate and slot decoder."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float | None = Field(default=1.0, gt=0)

    @property
    def pretraining_views(self) -> list[str]:
        return ["asr", "text", *(name for name in EDIT_NAMES if getattr(self, name))]

    @property
    def fine_tuning_views(self) -> list[str]:
        """The ASR hypothesis is always the first view."""
        if self.fine_tuning == "consistency":
            return [ASR_OR_NOISE_VIEW, "text", *(f"noise_{i}" for i in range(self.noise_views))]
        return self.pretraining_views[: {"asr": 1, "plain": 2, "mixture": None}[self.fine_tuning]]

    @property
    def uses_delete_view(self) -> bool:
        """Whether either training phase uses the delete view, which requires a tagger."""
        return self.delete and (self.pretrain_steps > 0 or self.fine_tuning == "mixture")

    def dump_pretraining_params(self) -> dict[str, object]:
        """Return the parameters that affect the pre-trained encoder, for its stage key."""
        prefixed_names = {name for name in type(self).model_fields if name.startswith("pretrain_")}
        loss_names = {"lambda_", "tau", "pooling", "mask_rate", "generated_pairs"}
        view_names = {*EDIT_NAMES, "edit_rate", "substitute"}
        return self.model_dump(include={*prefixed_names, *loss_names, *view_names, "dropout"})
