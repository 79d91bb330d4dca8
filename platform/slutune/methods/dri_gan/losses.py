"""Equations 1 to 8, vectorized over the members of a cohort. Every loss term has shape [members].

Real samples are concatenated by stream: the ASR hypotheses, then the references. A row may lack
either text, or its label.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from slutune.compute.distributed import ProcessGroup
from slutune.methods.dri_gan.networks import DiscriminatorOutput
from slutune.methods.dri_gan.params import DriGanParams

type LossTerms = dict[str, Tensor]

UNLABELED = -1
_SHARPENING_TEMPERATURE = 0.5  # the value in MixMatch (Berthelot et al. 2019)


@dataclass(frozen=True)
class MemberHyperparameters:
    """The fields of `DriGanParams` that the forward pass reads per member, each as [members]."""

    lambda_: Tensor
    tau: Tensor
    alpha: Tensor
    beta: Tensor
    margin: Tensor
    unsupervised_weight: Tensor
    teaching: Tensor

    @classmethod
    def from_params(cls, members: Sequence[DriGanParams], device: torch.device) -> Self:
        columns = ([getattr(member, field.name) for member in members] for field in fields(cls))
        return cls(*(torch.tensor(column, device=device) for column in columns))


@dataclass(frozen=True)
class GlobalBatch:
    """The labels and masks of the whole batch, of which every worker has a copy."""

    labels: Tensor
    """The class index of each row, or `UNLABELED`, with shape [rows]."""
    has_text: Tensor
    """Whether each row has a text in each stream, with shape [streams, rows]."""
    process_group: ProcessGroup

    @property
    def shard_slice(self) -> slice:
        return self.process_group.get_shard_slice(len(self.labels))

    @property
    def stream_count(self) -> int:
        return len(self.has_text)

    def compute_mean(self, values: Tensor, mask: Tensor) -> Tensor:
        """Average over the rows of all workers that `mask` selects. Return 0 if it selects none.

        `values` has shape [..., shard rows], and `mask` has shape [..., rows].
        """
        shard_sum = (values * self._compute_row_weights(mask)).sum(-1)
        return self.process_group.all_reduce_with_gradient(shard_sum)

    def compute_mean_vector(self, vectors: Tensor, mask: Tensor) -> Tensor:
        """Average like `compute_mean`, for `vectors` of shape [..., shard rows, width]."""
        shard_sum = (self._compute_row_weights(mask)[..., None, :] @ vectors).squeeze(-2)
        return self.process_group.all_reduce_with_gradient(shard_sum)

    def split_streams(self, values: Tensor) -> Tensor:
        """Reshape [members, streams × shard rows, ...] to [members, streams, shard rows, ...]."""
        return values.unflatten(1, (self.stream_count, values.shape[1] // self.stream_count))

    def _compute_row_weights(self, mask: Tensor) -> Tensor:
        return (mask / mask.sum(-1, keepdim=True).clamp(min=1))[..., self.shard_slice]


def compute_head_losses(
    real: DiscriminatorOutput, batch: GlobalBatch, hyperparameters: MemberHyperparameters
) -> LossTerms:
    """Return the loss terms for `gan: false`, which trains the discriminator as a classifier."""
    supervised = _compute_supervised_loss(real, batch, hyperparameters.alpha)
    return {"discriminator": supervised, "supervised": supervised}


def compute_gan_losses(
    real: DiscriminatorOutput,
    fake: DiscriminatorOutput,
    batch: GlobalBatch,
    hyperparameters: MemberHyperparameters,
) -> LossTerms:
    """Return the loss of each network, and the components of those losses for logging."""
    has_text = batch.has_text
    all_rows = torch.ones_like(has_text[0])
    real_features = batch.split_streams(real.features.float())
    fake_features = fake.features.float()
    real_log_odds = batch.split_streams(_compute_log_odds(real))
    fake_log_odds = _compute_log_odds(fake)

    supervised = _compute_supervised_loss(real, batch, hyperparameters.alpha)
    real_loss = batch.compute_mean(F.softplus(-real_log_odds), has_text)
    fake_loss = batch.compute_mean(F.softplus(fake_log_odds), all_rows)
    unsupervised = _combine_streams(real_loss, hyperparameters.alpha, has_text) + fake_loss  # eq. 6
    discriminator = supervised + hyperparameters.unsupervised_weight * unsupervised

    real_means = batch.compute_mean_vector(real_features.detach(), has_text)
    fake_mean = batch.compute_mean_vector(fake_features, all_rows)
    squared_errors = (real_means - fake_mean[:, None]).square().mean(-1)
    feature_matching = _combine_streams(squared_errors, hyperparameters.beta, has_text)  # eq. 8
    generator = feature_matching + batch.compute_mean(F.softplus(-fake_log_odds), all_rows)  # eq. 7

    terms = {
        "supervised": supervised,
        "unsupervised": unsupervised,
        "feature_matching": feature_matching,
    }
    if batch.stream_count == 2:
        is_paired = has_text.all(0)
        triplet = _compute_triplet_losses(real_features, fake_features, hyperparameters.margin)
        terms["triplet"] = batch.compute_mean(triplet, is_paired)
        terms["triplet_active"] = batch.compute_mean((triplet > 0).float(), is_paired)
        terms["teaching"] = batch.compute_mean(_compute_consistency_losses(real, batch), is_paired)
        discriminator = discriminator + hyperparameters.teaching * terms["teaching"]
        lambda_ = hyperparameters.lambda_
        discriminator = lambda_ * terms["triplet"] + (1 - lambda_) * discriminator  # eq. 2
    return {"discriminator": discriminator, "generator": generator, **terms}


def compute_saturated_fraction(gram: Tensor, batch: GlobalBatch) -> Tensor:
    """Return the fraction of `gram` that is near ±1, where τ has no effect and gradients vanish."""
    row_fractions = batch.split_streams((gram.detach().abs() > 0.99).float().mean(-1))
    return batch.compute_mean(row_fractions, batch.has_text).sum(-1) / batch.has_text.any(-1).sum()


def _compute_supervised_loss(
    real: DiscriminatorOutput, batch: GlobalBatch, alpha: Tensor
) -> Tensor:
    """Compute eqs. 3 to 5. The softmax excludes the fake class."""
    log_probs = batch.split_streams(real.logits[..., :-1].log_softmax(-1))
    labels = batch.labels[batch.shard_slice].clamp(min=0).expand(log_probs.shape[:-1])
    is_labeled = batch.has_text & (batch.labels != UNLABELED)
    row_losses = -log_probs.gather(-1, labels[..., None]).squeeze(-1)
    return _combine_streams(batch.compute_mean(row_losses, is_labeled), alpha, is_labeled)


def _compute_consistency_losses(real: DiscriminatorOutput, batch: GlobalBatch) -> Tensor:
    """Return the `teaching` loss of each row.

    It is the cross-entropy of the hypothesis's prediction against the reference's, which is
    sharpened and detached.
    """
    hypothesis_logits, reference_logits = batch.split_streams(real.logits[..., :-1]).unbind(1)
    targets = (reference_logits.detach() / _SHARPENING_TEMPERATURE).softmax(-1)
    return -(targets * hypothesis_logits.log_softmax(-1)).sum(-1)


def _compute_triplet_losses(real_features: Tensor, fake_features: Tensor, margin: Tensor) -> Tensor:
    """Compute eq. 1 for each row.

    The anchor is the ASR hypothesis, the positive is the reference, and the negative is the fake
    sample with the same row index.
    """
    anchor, positive = real_features.unbind(1)
    real_norms = torch.linalg.vector_norm(real_features, dim=-1).clamp(min=1e-8)
    fake_norms = torch.linalg.vector_norm(fake_features, dim=-1).clamp(min=1e-8)
    positive_cosine = torch.linalg.vecdot(anchor, positive) / (real_norms[:, 0] * real_norms[:, 1])
    negative_cosine = torch.linalg.vecdot(anchor, fake_features) / (real_norms[:, 0] * fake_norms)
    return F.relu(negative_cosine - positive_cosine + margin[:, None])


def _compute_log_odds(output: DiscriminatorOutput) -> Tensor:
    """Return t = log((1 − p_fake) / p_fake), so that −log p_fake = softplus(t) with no epsilon."""
    return output.logits[..., :-1].logsumexp(-1) - output.logits[..., -1]


def _combine_streams(losses: Tensor, asr_weight: Tensor, mask: Tensor) -> Tensor:
    """Return the weighted mean over streams of `losses`, which has shape [members, streams].

    If `mask` selects no row of one stream, the other stream has weight 1.
    """
    if len(mask) == 1:
        return losses[:, 0]
    weighted_mean = asr_weight * losses[:, 0] + (1 - asr_weight) * losses[:, 1]
    has_rows = mask.any(-1)
    return torch.where(has_rows.all(), weighted_mean, (losses * has_rows).sum(-1))
