"""Chooses the candidates of a spec that has neither `method` nor `candidates`.

Fine-tuning is sized by a nominal throughput, so that its learning rate schedule ends within the
budget. The scheduler starts the cheapest candidate first, and skips those that exceed the budget.
"""

import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from slutune.core.config import parse_config
from slutune.data import arrays
from slutune.data.table import (
    count_rows,
    get_distinct_texts,
    get_languages,
    get_metadata,
    get_references,
    select_in_scope_rows,
    select_splits,
    select_text_pairs,
)
from slutune.metrics.objective import SLOT_OBJECTIVES
from slutune.spec.hardware import CPU_FLOPS_PER_SECOND, GPU_FLOPS_PER_SECOND, estimate_token_count
from slutune.spec.schema import CandidateConfig, ResourcesConfig, Spec

DEFAULT_MINUTES = 10

_ENGLISH_WORD_PATTERN = (
    r"\b(the|what|you|and|my|this|how|please|with|that|are|from|it|want|who|where|when|have)\b"
)
_MIN_ENGLISH_ROW_FRACTION = 0.25
# With fewer dev rows, one standard error of the accuracy is 3 points or more.
_MIN_DEV_ROWS = 150
_MAX_CROSS_VALIDATION_ROWS = 1000
_FOLD_COUNT = 3
_MAX_TOKENS = 64
_FROZEN_BATCH_SIZE = 128
_FINE_TUNING_BATCH_SIZE = 32
# A pass trains on one view of each row. These are the forward and backward FLOPs of one token.
_TOKEN_FLOPS = {"small": 6.4e7, "base": 5.1e8, "large": 1.8e9}
_FROZEN_TOKEN_FLOPS = 4.2e7  # forward only
_MULTILINGUAL_SMALL_FACTOR = 2  # It has twice as many layers.
_LEARNING_RATES = {"small": (2e-4, 3e-4), "base": (5e-5, 8e-5), "large": (1.5e-5, 1e-5)}
"""The first trial has the first rate, because that is the nearest to the method's default."""
_BUDGET_FRACTION = 0.6
_CPU_COUNT_PER_COHORT = 4
_MIN_PASS_COUNTS = {"small": 0, "base": 6, "large": 15}
_MIN_PASSES_FOR_THREE_NOISE_VIEWS = 30


@dataclass(frozen=True)
class _EncoderFamily:
    frozen: str
    small: str
    base: str
    large: str


_ENGLISH_ENCODERS = _EncoderFamily(
    frozen="intfloat/e5-small-v2",
    small="sentence-transformers/all-MiniLM-L6-v2",
    base="FacebookAI/roberta-base",
    large="FacebookAI/roberta-large",
)
_MULTILINGUAL_ENCODERS = _EncoderFamily(
    frozen="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    small="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    base="FacebookAI/xlm-roberta-base",
    large="FacebookAI/xlm-roberta-large",
)


def add_automatic_candidates(spec: Spec, table: pa.Table) -> Spec:
    """Return `spec` with the candidates and the folds for `table`, which has all splits."""
    table = select_in_scope_rows(table)
    train_table = select_splits(table, "train")
    is_small = (
        count_rows(table)["dev"] < _MIN_DEV_ROWS and len(train_table) < _MAX_CROSS_VALIDATION_ROWS
    )
    if is_small and not spec.data.languages and "folds" not in spec.search.model_fields_set:
        spec = spec.update_search(folds=_FOLD_COUNT)
    encoders = _ENGLISH_ENCODERS if is_english(table) else _MULTILINGUAL_ENCODERS
    # A dev split without ASR errors cannot select an amount of noise.
    has_noisy_dev = len(select_text_pairs(select_splits(table, "dev"))) > 0
    row_count, entries = len(train_table), []
    if not {spec.search.objective, *spec.search.secondary_objectives} & {*SLOT_OBJECTIVES}:
        token_count = len(get_distinct_texts(table)) * estimate_token_count(table)
        is_within_budget = token_count * _FROZEN_TOKEN_FLOPS <= _estimate_available_flops(spec)
        encoder = encoders.frozen if is_within_budget else encoders.small
        entries += _list_intent_candidates(encoder, row_count, has_noisy_dev)
    if not get_metadata(table).has_translations or not entries:  # MoE-SLU rejects translations.
        entries += _list_fine_tuning_candidates(encoders, train_table, spec)
    return spec.model_copy(
        update={"candidates": [parse_config(CandidateConfig, entry) for entry in entries]}
    )


def is_english(table: pa.Table) -> bool:
    """Decide by the language tags, or without them by the frequency of common English words."""
    if languages := get_languages(table):
        return all(language.partition("-")[0] == "en" for language in languages)
    references = get_references(select_splits(table, "train"))
    has_english_word = arrays.match_pattern(references, _ENGLISH_WORD_PATTERN)
    return bool(has_english_word.mean() >= _MIN_ENGLISH_ROW_FRACTION)


def _may_have_gpu(config: ResourcesConfig) -> bool:
    """A cluster's GPUs are unknown before it has started its workers."""
    if config.gpus is not None:
        return config.gpus > 0
    return bool(os.environ.get("RAY_ADDRESS") or shutil.which("nvidia-smi"))


def _estimate_available_flops(spec: Spec) -> float:
    """Return the part of the time budget that one kind of candidate may use."""
    cpu_count = spec.resources.cpus or min(os.process_cpu_count() or 1, _CPU_COUNT_PER_COHORT)
    throughput = (
        GPU_FLOPS_PER_SECOND if _may_have_gpu(spec.resources) else cpu_count * CPU_FLOPS_PER_SECOND
    )
    return _BUDGET_FRACTION * 60 * (spec.search.minutes or math.inf) * throughput


def _list_intent_candidates(
    encoder: str, row_count: int, has_noisy_dev: bool
) -> list[dict[str, Any]]:
    frozen_encoders = [{"model": encoder, "layers": 2, "max_tokens": _MAX_TOKENS}]
    head_params = {
        "width": 256,
        "batch_size": _FROZEN_BATCH_SIZE,
        "epochs": _compute_epoch_count(row_count / _FROZEN_BATCH_SIZE, 8, 300, 3000),
    }
    return [
        {"method": "linear", "params": {} if has_noisy_dev else {"noise_copies": 4}},
        {
            "name": "frozen",
            "method": "dri-gan",
            "encoders": frozen_encoders,
            "params": head_params
            | {
                "gan": False,
                "learning_rate": {"low": 2e-3, "high": 1e-2, "log": True},
                "tau": {"low": 0.05, "high": 2, "log": True},
            },
        },
        {
            "name": "gan",
            "method": "dri-gan",
            "encoders": frozen_encoders,
            "params": head_params | {"learning_rate": 2e-3},
        },
    ]


def _list_fine_tuning_candidates(
    encoders: _EncoderFamily, train_table: pa.Table, spec: Spec
) -> Iterator[dict[str, Any]]:
    """Yield the small encoder, and each larger one for which the budget allows enough passes."""
    has_gpu, row_count = _may_have_gpu(spec.resources), len(train_table)
    flop_count = _estimate_available_flops(spec) / (1 + (spec.search.folds or 0))
    token_count = row_count * estimate_token_count(train_table)
    max_epochs = _compute_epoch_count(row_count / _FINE_TUNING_BATCH_SIZE, 10, 400, 10_000)
    for name, token_flops in _TOKEN_FLOPS.items():
        is_deeper = name == "small" and encoders is _MULTILINGUAL_ENCODERS
        pass_flops = token_count * token_flops * (_MULTILINGUAL_SMALL_FACTOR if is_deeper else 1)
        pass_count = min(flop_count / pass_flops, 5 * max_epochs)
        if pass_count < _MIN_PASS_COUNTS[name] or (name == "large" and not has_gpu):
            return
        noise_views = 3 if pass_count >= _MIN_PASSES_FOR_THREE_NOISE_VIEWS else int(pass_count >= 6)
        epochs = max(1, min(int(pass_count / (2 + noise_views)), max_epochs))
        flop_count -= epochs * (2 + noise_views) * pass_flops
        yield {
            "name": name,
            "method": "moe-slu",
            "encoders": [{"model": getattr(encoders, name), "max_tokens": _MAX_TOKENS}],
            "params": {
                "fine_tuning": "consistency",
                "noise_views": noise_views,
                "gamma": {"low": 0.5, "high": 4},
                "pretrain_steps": 0,
                "pooling": "mean",
                "epochs": epochs,
                "patience": None,
                "batch_size": _FINE_TUNING_BATCH_SIZE,
                "learning_rate": list(_LEARNING_RATES[name]),
                "head_learning_rate": 1e-3,
            },
        }


def _compute_epoch_count(
    steps_per_epoch: float, default_count: int, min_steps: int, max_steps: int
) -> int:
    """Return `default_count`, adjusted so that small data has enough steps and large data fewer."""
    steps = math.ceil(steps_per_epoch)
    count = min(max(default_count, math.ceil(min_steps / steps)), max_steps // steps)
    return max(1, min(count, 5 * default_count))
