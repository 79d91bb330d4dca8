"""Checks that a spec's encoders can load, from their configuration and tokenizer alone."""

from collections.abc import Sequence
from pathlib import Path

from slutune import hub
from slutune.core.errors import UserError
from slutune.inference.manifest import Encoder
from slutune.methods.dri_gan.method import DriGan
from slutune.methods.moe_slu.method import MoeSlu
from slutune.spec.candidates import Candidate, name_candidate_in_errors
from slutune.spec.resolved import ResolvedSpec

HUB_TIMEOUT_SECONDS = 5.0
"""Shorter than a sweep's timeout, because here it only skips a check."""


def validate_encoders(resolved_spec: ResolvedSpec, revisions: Sequence[str | None]) -> list[str]:
    """Raise `UserError` for an encoder that can't load. It downloads no weights.

    Return the names of the encoders that were not checked, because the Hub is unavailable.
    """
    unchecked_models, remaining_revisions = [], iter(revisions)
    for candidate in resolved_spec.candidates:
        for encoder in candidate.encoders:
            try:
                with (
                    name_candidate_in_errors(candidate.key),
                    hub.open_model_metadata(
                        encoder.model,
                        next(remaining_revisions),
                        allow_pickle=encoder.allow_pickle,
                        timeout_seconds=HUB_TIMEOUT_SECONDS,
                    ) as directory,
                ):
                    _validate_architecture(candidate, encoder, directory)
            except hub.HubUnavailableError:
                unchecked_models.append(encoder.model)
    return list(dict.fromkeys(unchecked_models))


def _validate_architecture(candidate: Candidate, encoder: Encoder, directory: Path) -> None:
    """Check the requirements of the built-in methods. A custom method may load any model."""
    from transformers import AutoModel

    from slutune.methods.dri_gan.frozen_encoder import validate_encoder_options

    if isinstance(candidate.method, DriGan):
        _, model = hub.load_architecture(encoder.model, directory, AutoModel)
        validate_encoder_options(encoder, model, hub.declares_causal_attention(model))
    elif isinstance(candidate.method, MoeSlu):
        _validate_moe_slu_encoder(candidate, encoder.model, directory)


def _validate_moe_slu_encoder(candidate: Candidate, name: str, directory: Path) -> None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel

    tokenizer, model = hub.load_architecture(name, directory, AutoModel)
    if model.config.is_encoder_decoder or hub.declares_causal_attention(model):
        raise UserError(
            f"encoders: {name} is not a bidirectional text encoder, which moe-slu requires. "
            "Use a model such as BERT or RoBERTa."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"encoders: moe-slu requires a tokenizer that the tokenizers library can run, but "
            f"{name} has a {type(tokenizer).__name__}. Use a model that has a tokenizer.json."
        )
    space = candidate.space
    uses_pretraining = any(
        space.resolve_params(sample)["pretrain_steps"] for sample in space.get_peak_samples()
    )
    if uses_pretraining and (
        tokenizer.mask_token_id is None or type(model.config) not in MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise UserError(
            f"encoders: {name} has no mask token or no masked language model class, which "
            "pre-training requires. Set params.pretrain_steps to 0, or use another model."
        )
