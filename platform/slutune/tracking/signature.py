"""The output schema of a registered model."""

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import Array, Object, Property

_SLOT_TYPE = Object(
    [
        *(Property(name, "string") for name in ("type", "value", "normalized_value")),
        *(Property(name, "long") for name in ("start", "end")),
    ]
)
MODEL_SIGNATURE = ModelSignature(
    # No input schema fits both texts and N-best lists. With a named column, MLflow rejects a list
    # of strings. With an unnamed one, it silently drops all columns or hypotheses but the first.
    inputs=None,
    outputs=Schema(
        [
            ColSpec("string", "text"),
            ColSpec("string", "intent"),
            ColSpec("double", "confidence"),
            ColSpec(Array(_SLOT_TYPE), "slots"),
        ]
    ),
)
