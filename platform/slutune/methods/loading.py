"""Creates the predictor of a saved model. A model's files select only among built-in methods."""

from typing import TYPE_CHECKING, Any

from slutune.core.errors import UserError
from slutune.inference.ensemble import EnsemblePredictor
from slutune.inference.predictions import Predictor
from slutune.methods.base import Method
from slutune.methods.model_files import ModelFiles
from slutune.methods.registry import BUILT_IN_METHODS, load_method
from slutune.storage.stages import StageStore

if TYPE_CHECKING:
    from slutune.compute.device import Device


def create_predictor(
    model_files: ModelFiles, method: Method[Any] | None, device: Device, stages: StageStore | None
) -> Predictor:
    """`method` is required for a custom method, and is ignored for an ensemble."""
    if model_files.members:
        predictors = [
            create_predictor(member, None, device, stages) for member in model_files.members
        ]
        return EnsemblePredictor(model_files.get_ensemble_params(), predictors)
    method_name = model_files.manifest.method
    if method is None and method_name not in BUILT_IN_METHODS:
        raise UserError(
            f"This model needs the method {method_name}, which is not built in, and a "
            "model's files may not choose what code runs. If you trust the method, pass it "
            "with --method or Model.load(..., method=...)."
        )
    method = method or load_method(method_name)
    return method.predictor(model_files.to_saved(method), device, stages)
