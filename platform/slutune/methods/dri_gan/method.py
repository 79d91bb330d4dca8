"""DRI-GAN's implementation of `Method`. Importing this module does not import torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from slutune.core.errors import UserError
from slutune.data.table import get_metadata, select_text_pairs
from slutune.inference.manifest import Encoder
from slutune.inference.predictions import Predictor
from slutune.methods.base import Baseline, Learner, Method, Runtime, Saved, Stage, Task
from slutune.methods.dri_gan.embeddings import EmbeddingStage, create_embedding_caches
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.dri_gan.streams import build_streams, list_embedded_texts
from slutune.methods.inactive_params import InactiveParamRule, collect_inactive_params
from slutune.storage.stages import StageStore

if TYPE_CHECKING:
    from slutune.compute.device import Device


class DriGan(Method[DriGanParams]):
    params = DriGanParams
    encoders = (
        Encoder(model="HuggingFaceTB/SmolLM2-135M-Instruct", layers=5),
        Encoder(model="sentence-transformers/all-MiniLM-L6-v2"),
        Encoder(model="distilbert/distilroberta-base"),
    )
    space: ClassVar = {
        "lambda": {"low": 0.0, "high": 0.9},
        "tau": {"low": 0.05, "high": 2.0, "log": True},
        "alpha": {"low": 0.3, "high": 1.0},
        "beta": {"low": 0.0, "high": 1.0},
        "margin": [0.2, 0.5, 1.0],
        "unsupervised_weight": {"low": 0.001, "high": 1.0, "log": True},
        "teaching": {"low": 0.0, "high": 1.5},
    }
    departures: ClassVar = {"unsupervised_weight": 0.02, "teaching": 0.5}
    per_member = frozenset({*space, "learning_rate", "weight_decay", "max_grad_norm", "patience"})
    baseline = Baseline("the supervised head", {"gan": False})

    def check(self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table) -> None:
        inputs = fixed.get("inputs", "both")
        if inputs != "both" and train[inputs].null_count == len(train):
            raise UserError(f"params.inputs is {inputs}, but no training row has '{inputs}'.")

    def inert(
        self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table
    ) -> dict[str, str]:
        pair_params = ["lambda", "margin", "teaching"]
        generator_params = ["beta", "noise_size"]
        two_stream_params = [*pair_params, "alpha", "beta"]
        has_empty_column = len(train) in (train["text"].null_count, train["asr"].null_count)
        has_references = train["text"].null_count < len(train)
        may_inject_noise = has_references and fixed.get("noise_copies") != 0
        has_single_layer = sum(encoder.layers for encoder in encoders) == 1
        # Each rule is (condition, reason, parameters). The first matching rule gives the reason.
        rules: list[InactiveParamRule] = [
            (
                fixed.get("gan") is False,
                "gan is false",
                [*pair_params, *generator_params, "unsupervised_weight"],
            ),
            (fixed.get("inputs", "both") != "both", "inputs names one input", two_stream_params),
            (fixed.get("inputs") == "text", "inputs is text", ["noise_copies"]),
            (get_metadata(train).has_translations, "the inputs are translations", ["noise_copies"]),
            (not has_references, "the data has no reference text", [*two_stream_params, "inputs"]),
            (has_empty_column, "the data has no ASR text", ["inputs"]),
            (
                has_empty_column and not may_inject_noise,
                "the data has no ASR text and noise_copies is 0",
                two_stream_params,
            ),
            (
                not len(select_text_pairs(train)) and not may_inject_noise,
                "no row has both reference and ASR text",
                pair_params,
            ),
            (fixed.get("lambda") == 0, "lambda is 0", ["margin"]),
            (fixed.get("lambda") == 1, "lambda is 1", ["alpha", "unsupervised_weight", "teaching"]),
            (
                fixed.get("lambda") == 0 and fixed.get("unsupervised_weight") == 0,
                "lambda and unsupervised_weight are 0, so the generated samples are unused",
                generator_params,
            ),
            (fixed.get("fusion") == "concatenation", "fusion is concatenation", ["tau"]),
            (
                fixed.get("fusion") == "standardised" and has_single_layer,
                "the co-occurrence matrix of one layer of one encoder is constant",
                ["tau"],
            ),
        ]
        return collect_inactive_params(rules)

    def ablations(self, settings: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
        # The keys are arm names, which existing sweeps have stored.
        return {
            "no teaching": {"teaching": 0.0},
            "no triplet loss": {"lambda": 0.0},
            "one input: ASR text, or the anchor language": {"inputs": "asr"},
            "one input: the reference, or the positive language": {"inputs": "text"},
            "no use of the fakes": {"lambda": 0.0, "unsupervised_weight": 0.0},
            "no GAN": {"gan": False},
            "no noise injection": {"noise_copies": 0},
        }

    def stages(self, params: DriGanParams, task: Task) -> Sequence[Stage]:
        texts = list_embedded_texts(task, build_streams(params, task))
        return [EmbeddingStage(cache, texts) for cache in create_embedding_caches(task)]

    def member_bytes(self, params: DriGanParams, task: Task) -> int:
        from slutune.methods.dri_gan.learner import estimate_member_bytes

        return estimate_member_bytes(params, task)

    def learner(self, members: Sequence[DriGanParams], task: Task, runtime: Runtime) -> Learner:
        from slutune.methods.dri_gan.learner import DriGanLearner

        return DriGanLearner(members, task, runtime.device, runtime.process_group)

    def predictor(
        self, saved: Saved[DriGanParams], device: Device, stages: StageStore | None
    ) -> Predictor:
        from slutune.methods.dri_gan.predictor import DriGanPredictor

        return DriGanPredictor(saved, device, stages)
