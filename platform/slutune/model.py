"""Loads and evaluates a saved model. Importing this module does not import torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from slutune.core.errors import UserError
from slutune.data.leakage import IN_TRAIN_COLUMN
from slutune.data.numbers import spell_table_numbers
from slutune.data.table import get_intents
from slutune.inference.manifest import Manifest
from slutune.inference.pipeline import InferencePipeline
from slutune.methods.base import Method
from slutune.methods.loading import create_predictor
from slutune.methods.model_files import read_model_files
from slutune.metrics.objective import Scores
from slutune.metrics.scorer import Scorer
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore

if TYPE_CHECKING:
    from slutune.compute.device import Device


@dataclass(frozen=True, kw_only=True)
class Model(InferencePipeline):
    """An `InferencePipeline` that is loaded from a model directory and can be evaluated."""

    manifest: Manifest

    @classmethod
    def load(
        cls,
        folder: str | Path | StoragePath,
        *,
        method: Method[Any] | None = None,
        device: Device | None = None,
        stages: StageStore | None = None,
    ) -> Self:
        """Load the model from `folder`, the path or URI of a sweep's `model/` directory.

        `method` is required if the model's method is not built in.
        """
        from slutune.compute.device import Device

        directory = folder if isinstance(folder, StoragePath) else StoragePath.from_uri(folder)
        model_files = read_model_files(directory)
        manifest = model_files.manifest
        device = device or Device.select_best(manifest.precision)
        try:
            predictor = create_predictor(model_files, method, device, stages)
        except KeyError as error:
            raise UserError(f"The model in {directory} is corrupt: {error} is missing.") from error
        return cls(
            predictor=predictor,
            intents=manifest.intents,
            preprocess_text=manifest.preprocess_text,
            temperature=manifest.temperature,
            nbest_weights=manifest.nbest_weights,
            manifest=manifest,
        )

    def evaluate(self, table: pa.Table) -> Scores:
        scorer = self.create_scorer(table)
        return scorer.compute_scores(self.predictor.predict(scorer.texts))

    def evaluate_with_predictions(self, table: pa.Table) -> tuple[Scores, pa.Table]:
        """Return the scores, and the labeled rows of `table` with their predictions as columns."""
        scorer = self.create_scorer(table)
        predictions = self.predictor.predict(scorer.texts)
        combined = scorer.combine_predictions(predictions)
        intents = pa.array(self.intents).take(combined.intent_indices)
        slots = [scorer.get_scored_slots(predictions, index) for index in combined.text_indices]
        rows = scorer.rows.select(["id", "language", "text", "asr", "intent", "slots"])
        rows = rows.append_column("predicted", intents)
        rows = rows.append_column("predicted_slots", pa.array(slots, table["slots"].type))
        rows = rows.append_column("confidence", pa.array(combined.confidences))
        return scorer.compute_scores(predictions), rows

    def calibrate_temperature(self, dev_table: pa.Table) -> Self:
        """Return a copy whose temperature, and N-best weights, are fitted to `dev_table`."""
        from slutune.metrics import calibration  # prediction does not need SciPy

        scorer = self.create_scorer(dev_table)
        logits, gold_indices = self.predictor.predict(scorer.texts).logits, scorer.gold_indices
        temperature = calibration.fit_temperature(logits[scorer.hypothesis_indices], gold_indices)
        weights = None
        if scorer.nbest_lists.has_alternatives:
            weights = calibration.fit_nbest_weights(
                scorer.nbest_lists, logits, gold_indices, temperature
            )
        field_updates: dict[str, Any] = {"temperature": temperature, "nbest_weights": weights}
        return replace(
            self, manifest=self.manifest.model_copy(update=field_updates), **field_updates
        )

    def create_scorer(self, table: pa.Table) -> Scorer:
        if not get_intents(table):
            raise UserError("The data has no row with an 'intent' to score against.")
        table = spell_table_numbers(table) if self.manifest.spells_numbers else table
        if self.manifest.format == 1 and IN_TRAIN_COLUMN in table.column_names:
            table = table.drop_columns(IN_TRAIN_COLUMN)  # Its stored scores have no `_unseen`.
        return Scorer(
            table,
            self.intents,
            self.manifest.languages,
            temperature=self.temperature,
            nbest_weights=self.nbest_weights,
        )
