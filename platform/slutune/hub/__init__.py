"""Resolves and loads Hugging Face models from a directory, the local cache or the Hub.

huggingface_hub and transformers read their environment variables at import time, so they are
imported inside functions, after `configure_process` has run.
"""

from slutune.hub.download import (
    download_file,
    download_model,
    get_cached_revision,
    open_model_metadata,
    resolve_revision,
)
from slutune.hub.loading import (
    declares_causal_attention,
    get_max_input_tokens,
    load_architecture,
    load_pretrained,
    load_safe_config,
)
from slutune.hub.model_directory import list_loaded_files
from slutune.hub.request import HubUnavailableError

__all__ = [
    "HubUnavailableError",
    "declares_causal_attention",
    "download_file",
    "download_model",
    "get_cached_revision",
    "get_max_input_tokens",
    "list_loaded_files",
    "load_architecture",
    "load_pretrained",
    "load_safe_config",
    "open_model_metadata",
    "resolve_revision",
]
