"""The pyfunc loader module for `mlflow models serve` and `mlflow.pyfunc.load_model`.

Registered models store this module's name, so it must not change.
"""

import json
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from slutune.core.errors import UserError
from slutune.core.formatting import format_names
from slutune.inference.ensemble import ENSEMBLE_METHOD
from slutune.inference.manifest import MANIFEST_FILE
from slutune.methods.registry import load_method

if TYPE_CHECKING:
    from slutune.model import Model


class _PyfuncModel:
    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, model_input: Any) -> pd.DataFrame:
        """Return one prediction per text or N-best list of `model_input`."""
        try:
            predictions = self._model.predict(_list_utterances(model_input))
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error
        return pd.DataFrame(predictions, columns=["text", "intent", "confidence", "slots"])


def _list_utterances(model_input: Any) -> list[Any]:
    """Convert any input of MLflow's to one item per utterance. A missing text is an empty one."""
    if isinstance(model_input, pd.DataFrame):
        model_input = _select_input_cells(model_input)
    items = _convert_arrays(model_input)
    if isinstance(items, dict) and isinstance(items.get("text"), list):  # a column
        items = items["text"]
    return list(map(_convert_scalar, items if isinstance(items, list) else [items]))


def _select_input_cells(frame: pd.DataFrame) -> pd.Series:
    """Return each row's N-best list, else its text. Without column names, use the first column."""
    names = [name for name in ("hypotheses", "text", 0) if name in frame.columns]
    if not names:
        raise UserError(
            "Send a list of texts, or rows with a 'text' or 'hypotheses' column. "
            f"The columns are: {format_names(list(map(str, frame.columns)))}."
        )
    return reduce(pd.Series.combine_first, (frame[name].astype(object) for name in names))


def _convert_scalar(item: Any) -> Any:
    if isinstance(item, list | dict | str):
        return item
    return "" if pd.isna(item) else str(item)


def _convert_arrays(value: Any) -> Any:
    """Undo MLflow's conversion of a request's lists and strings to NumPy arrays."""
    if isinstance(value, np.ndarray | np.generic | pd.Series):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_arrays(item) for key, item in value.items()}
    return list(map(_convert_arrays, value)) if isinstance(value, list | tuple) else value


def _load_pyfunc(model_directory: str) -> _PyfuncModel:
    """Load the model with the method that its manifest names.

    Loading an MLflow model already executes its bundled code, so that method is trusted.
    """
    from slutune.model import Model

    method_name = json.loads(Path(model_directory, MANIFEST_FILE).read_bytes())["method"]
    method = None if method_name == ENSEMBLE_METHOD else load_method(method_name)
    return _PyfuncModel(Model.load(model_directory, method=method))
