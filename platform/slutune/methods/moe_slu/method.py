"""The `Method` of MoE-SLU. Modules that import torch are imported inside the hooks."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from slutune.core.errors import UserError
from slutune.data.table import get_metadata, get_slot_types, select_text_pairs
from slutune.inference.manifest import Encoder
from slutune.inference.predictions import Predictor
from slutune.methods.base import Baseline, Learner, Method, Runtime, Saved, Stage, Task
from slutune.methods.figures import Figure
from slutune.methods.inactive_params import InactiveParamRule, collect_inactive_params
from slutune.methods.moe_slu.params import EDIT_NAMES, MoeSluParams
from slutune.methods.moe_slu.tagging import TaggingStage, load_stanza
from slutune.methods.noise.injection import needs_fallback_errors

if TYPE_CHECKING:
    import pyarrow as pa

    from slutune.compute.device import Device
    from slutune.storage.stages import StageStore

_PRETRAINING_PARAMS = (
    "lambda",
    "tau",
    "mask_rate",
    "generated_pairs",
    "pretrain_batch_size",
    "pretrain_learning_rate",
)
_GENERATED_VIEW_PARAMS = (*EDIT_NAMES, "edit_rate", "substitute")


class MoeSlu(Method[MoeSluParams]):
    params = MoeSluParams
    encoders = (Encoder(model="FacebookAI/roberta-base", max_tokens=64),)
    space: ClassVar = {
        "lambda": {"low": 0.1, "high": 0.9},
        "tau": {"low": 0.05, "high": 1.0, "log": True},
        "gamma": {"low": 0.0, "high": 4.0},
    }
    departures: ClassVar = {"substitute": True}
    per_member = frozenset(
        {
            "gamma",
            "learning_rate",
            "head_learning_rate",
            "weight_decay",
            "max_grad_norm",
            "patience",
        }
    )
    baseline = Baseline("plain fine-tuning", {"fine_tuning": "plain", "pretrain_steps": 0})

    def check(self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table) -> None:
        if len(encoders) != 1:
            raise UserError(f"encoders has {len(encoders)} models, but moe-slu fine-tunes one.")
        if get_metadata(train).has_translations:
            raise UserError(
                "data.languages pairs translations, but moe-slu requires a reference and its ASR "
                "hypothesis in one language. Use dri-gan, or remove data.languages.positive."
            )
        if unused_keys := encoders[0].model_fields_set & {"layers", "pooling"}:
            raise UserError(
                "encoders: moe-slu uses the last layer, pooled according to params.pooling. "
                f"Remove {min(unused_keys)}."
            )

    def fills_slots(self, fixed: Mapping[str, Any]) -> bool:
        return fixed.get("slots") is True

    def inert(
        self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table
    ) -> dict[str, str]:
        uses_mixture = fixed.get("fine_tuning", "mixture") == "mixture"
        uses_contrastive_loss = 0 not in (fixed.get("pretrain_steps"), fixed.get("lambda"))
        edits = {name for name in EDIT_NAMES if fixed.get(name) is not False}
        may_use_consistency = fixed.get("fine_tuning", "consistency") == "consistency"
        has_error_model = len(select_text_pairs(train)) > 0 or needs_fallback_errors(train)
        can_inject_errors = bool(edits) and has_error_model
        # (condition, reason, parameter names). The first matching rule determines the reason.
        rules: list[InactiveParamRule] = [
            (fixed.get("pretrain_steps") == 0, "pretrain_steps is 0", _PRETRAINING_PARAMS),
            (fixed.get("lambda") == 0, "lambda is 0", ["tau", "generated_pairs"]),
            (fixed.get("lambda") == 1, "lambda is 1", ["mask_rate"]),
            (
                not uses_mixture and not may_use_consistency,
                "fine_tuning is not mixture or consistency",
                ["gamma"],
            ),
            (not may_use_consistency, "fine_tuning is not consistency", ["noise_views"]),
            (
                not uses_mixture and not uses_contrastive_loss,
                "no loss uses the generated views",
                _GENERATED_VIEW_PARAMS,
            ),
            (
                not uses_mixture and not can_inject_errors,
                "no view has injected ASR errors",
                ["substitute"],
            ),
            (len(edits) < 2, "there are fewer than two generated views", ["generated_pairs"]),
            (not {"repeat", "delete"} & edits, "repeat and delete are false", ["edit_rate"]),
            (not get_slot_types(train), "the data has no slots", ["slots", "copy_slots"]),
            (fixed.get("slots") is False, "slots is false", ["copy_slots"]),
        ]
        return collect_inactive_params(rules)

    def ablations(self, settings: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
        asr_only = {"fine_tuning": "asr"}
        return {
            "no substitution": {"substitute": False},
            **{f"no {name} view": {name: False} for name in EDIT_NAMES},
            "no mixture": asr_only,
            "no mixture, twice the batch": {**asr_only, "batch_size": 2 * settings["batch_size"]},
            "no JSD": {"gamma": 0.0},
            "no noise views": {"noise_views": 0},
        }

    def shared_by_seeds(self, settings: Mapping[str, Any]) -> str | None:
        return "pre-training" if settings["pretrain_steps"] else None

    def figures(self, saved: Saved[MoeSluParams], task: Task, device: Device) -> Sequence[Figure]:
        from slutune.methods.moe_slu.figures import build_figures

        return build_figures(saved, task, device)

    def stages(self, params: MoeSluParams, task: Task) -> Sequence[Stage]:
        stage = TaggingStage(task)
        return [stage] if params.uses_delete_view and stage.size else []

    def fetch(self, params: MoeSluParams, task: Task) -> None:
        if self.stages(params, task):
            load_stanza(task.tagger, use_gpu=False)

    def member_bytes(self, params: MoeSluParams, task: Task) -> int:
        from slutune.methods.moe_slu.learner import estimate_member_bytes

        return estimate_member_bytes(params, task)

    def learner(self, members: Sequence[MoeSluParams], task: Task, runtime: Runtime) -> Learner:
        from slutune.methods.moe_slu.learner import MoeSluLearner

        return MoeSluLearner(members, task, runtime)

    def predictor(
        self, saved: Saved[MoeSluParams], device: Device, stages: StageStore | None
    ) -> Predictor:
        from slutune.methods.moe_slu.network import MoeSluNetwork

        return MoeSluNetwork.from_saved(saved, device)
