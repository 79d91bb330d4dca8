"""Loads a model with transformers, without remote code and without console output."""

import json
import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from slutune.core.errors import UserError
from slutune.hub.download import download_model
from slutune.hub.model_directory import is_model_complete
from slutune.hub.request import disable_telemetry, format_reason

_UNSAFE_KEY_SUFFIXES = ("_implementation", "_implementation_internal", "transformers_weights")


def load_pretrained(
    model: str, revision: str | None, auto_class: Any, dtype: Any, *, allow_pickle: bool = False
) -> tuple[Any, Any, list[str]]:
    """Return the tokenizer, the model, and the names of the weights missing from the checkpoint.

    `auto_class` is a transformers class such as `AutoModel`.
    """
    directory = download_model(model, revision, allow_pickle=allow_pickle)
    with _enter_loading(model):
        tokenizer, config = _load_tokenizer_and_config(model, directory)
        pretrained_model, loading_info = auto_class.from_pretrained(
            directory,
            config=config,
            dtype=dtype,
            use_safetensors=not allow_pickle or is_model_complete(directory, allow_pickle=False),
            weights_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # Otherwise the error refers to the suppressed report.
            output_loading_info=True,
        )
    _validate_text_input(model, pretrained_model)
    if mismatched_keys := loading_info["mismatched_keys"]:
        name, shape, expected_shape = min(mismatched_keys)
        raise UserError(
            f"The weights of {model} don't match its config.json: {name} has shape "
            f"{list(shape)}, but {list(expected_shape)} is expected."
        )
    return tokenizer, pretrained_model, sorted(loading_info["missing_keys"])


def load_architecture(model: str, directory: Path, auto_class: Any) -> tuple[Any, Any]:
    """Return the tokenizer, and the model on the meta device. It reads no weights."""
    import torch

    with _enter_loading(model):
        tokenizer, config = _load_tokenizer_and_config(model, directory)
        with torch.device("meta"):
            meta_model = auto_class.from_config(config, trust_remote_code=False)
    _validate_text_input(model, meta_model)
    return tokenizer, meta_model


def load_safe_config(content: bytes) -> Any:
    """Parse a `config.json`, dropping the keys that can select code on the Hub or a pickle."""
    from transformers import AutoConfig

    def drop_unsafe_keys(values: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value for key, value in values.items() if not key.endswith(_UNSAFE_KEY_SUFFIXES)
        }

    return AutoConfig.for_model(**json.loads(content, object_hook=drop_unsafe_keys))


def get_max_input_tokens(tokenizer: Any, model: Any) -> int:
    position_count = getattr(model.config, "max_position_embeddings", None) or 10**6
    # RoBERTa's position IDs start at 2, and a causal model's input may get a start token.
    return min(tokenizer.model_max_length, position_count - 2)


def declares_causal_attention(model: Any) -> bool:
    """Return whether the model's text encoder is marked as causal. Some older families omit it."""
    if model.config.is_encoder_decoder or not getattr(model.config, "is_causal", True):
        return False
    return any(getattr(module, "is_causal", False) for module in model.modules())


def _validate_text_input(name: str, model: Any) -> None:
    if model.main_input_name != "input_ids":
        raise UserError(f"{name} is not a text model: its input is {model.main_input_name}.")


def _load_tokenizer_and_config(model: str, directory: Path) -> tuple[Any, Any]:
    from transformers import AutoTokenizer

    config = load_safe_config((directory / "config.json").read_bytes())
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    # Without vocabulary files, transformers returns a tokenizer for which every word is unknown.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise UserError(
            f"{model} has no tokenizer vocabulary, such as tokenizer.json. "
            "Save the model's tokenizer to the same directory with save_pretrained."
        )
    return tokenizer, config


@contextmanager
def _enter_loading(model: str) -> Iterator[None]:
    """Suppress transformers' progress bar and load report, and translate its errors."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers.utils import logging as transformers_logging

    logger = transformers_logging.get_logger()
    with disable_telemetry():
        previous_level = logger.level
        if previous_level == logging.WARNING:  # the default level; any other is the user's choice
            logger.setLevel(logging.ERROR)
        previous_hook = transformers_logging.set_tqdm_hook(
            lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
        )
        try:
            yield
        except pickle.UnpicklingError as error:
            raise UserError(
                f"The pickled weights of {model} contain objects other than tensors, so torch "
                "refuses them with weights_only=True. Use a copy that has safetensors weights."
            ) from error
        except (
            OSError,
            ValueError,
            TypeError,
            KeyError,
            ImportError,
            StrictDataclassError,
        ) as error:
            raise UserError(f"transformers can't load {model}: {format_reason(error)}") from error
        finally:
            transformers_logging.set_tqdm_hook(previous_hook)
            logger.setLevel(previous_level)
