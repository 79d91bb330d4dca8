"""The contrastive loss (eq. 1) and the fine-tuning loss terms (eqs. 4 and 6 to 11).

The order of views is the ASR hypothesis, the reference, then the generated views.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_contrastive_loss(
    embeddings: Tensor, sentence_ids: Tensor, tau: float, generated_pairs: str
) -> Tensor:
    """Return the mean loss over ordered positive pairs of `embeddings`: [views, rows, hidden size].

    Rows with equal `sentence_ids` have the same reference, and are not negatives of each other.
    """
    view_count, row_count = embeddings.shape[:2]
    normalized = F.normalize(embeddings.flatten(0, 1).float(), dim=-1)
    similarity = normalized @ normalized.T / tau

    indices = torch.arange(view_count * row_count, device=embeddings.device)
    rows, is_generated = indices % row_count, indices >= 2 * row_count
    is_same_row, is_off_diagonal = rows[:, None] == rows, indices[:, None] != indices
    is_other_sentence = sentence_ids[rows][:, None] != sentence_ids[rows]
    is_generated_pair = is_same_row & is_generated[:, None] & is_generated
    is_positive = is_same_row & is_off_diagonal
    is_in_denominator = is_off_diagonal & (is_same_row | is_other_sentence)
    if generated_pairs != "positive":
        is_positive = is_positive & ~is_generated_pair
    if generated_pairs == "ignore":
        is_in_denominator = is_in_denominator & ~is_generated_pair

    masked_similarity = similarity.masked_fill(~is_in_denominator, -torch.inf)
    log_probs = similarity - masked_similarity.logsumexp(-1, keepdim=True)
    return -(log_probs * is_positive).sum() / is_positive.sum()


def compute_fine_tuning_losses(
    log_probs: Tensor, log_gate: Tensor | None, targets: Tensor, *, substitute: bool
) -> dict[str, Tensor]:
    """Return each loss term, summed over items and keyed by the suffix of its name.

    `log_probs` is [views, items, classes], `log_gate` is [views, items] and `targets` is [items].
    An item is a row or a decoder step. If `log_gate` is None, the only term is the cross-entropy
    averaged over views.
    """
    cross_entropy = _compute_cross_entropy(log_probs, targets)
    if log_gate is None:
        return {"": cross_entropy.mean(0).sum()}
    log_asr = log_probs[0]
    log_mixture = (log_gate[..., None] + log_probs).logsumexp(0)  # eq. 4, on probabilities
    log_mean = torch.logaddexp(log_asr, log_mixture) - math.log(2)
    divergence = log_asr.exp() * (log_asr - log_mean) + log_mixture.exp() * (log_mixture - log_mean)
    terms = {
        "": cross_entropy[0].sum(),  # eqs. 6 and 8
        "_mixture": -log_mixture.gather(-1, targets[:, None]).sum(),  # eqs. 7 and 9
        "_jsd": divergence.sum() / 2,  # eqs. 10 and 11
    }
    if substitute:
        # The gate assigns low weights to views with injected errors, so the mixture term gives them
        # almost no gradient.
        terms["_views"] = cross_entropy[1:].sum()
    return terms


def compute_consistency_losses(log_probs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Like `compute_fine_tuning_losses`, for consistency fine-tuning, which is not in the paper.

    The terms are the views' mean cross-entropy, and their mean KL divergence from their average.
    """
    log_mean = log_probs.logsumexp(0) - math.log(len(log_probs))
    divergence = (log_probs.exp() * (log_probs - log_mean)).sum() / len(log_probs)
    return {"": _compute_cross_entropy(log_probs, targets).mean(0).sum(), "_jsd": divergence}


def _compute_cross_entropy(log_probs: Tensor, targets: Tensor) -> Tensor:
    """Return the loss of each view of each item, as [views, items]."""
    return -log_probs.gather(-1, targets.expand(len(log_probs), -1)[..., None]).squeeze(-1)
