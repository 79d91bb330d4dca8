"""Represents a metric as per-row counts, which determine its value and its sampling error."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class MetricCounts:
    """Parallel arrays of entries, each with a row index, a numerator, a denominator and a part.

    The metric is the mean over parts of sum(numerators) / sum(denominators). Accuracy has one part,
    macro-F1 has one per class, and zero-shot accuracy has one per language.
    """

    rows: NDArray[np.int64]
    numerators: NDArray[np.float64]
    denominators: NDArray[np.float64]
    parts: NDArray[np.int64]

    @classmethod
    def from_rows(
        cls,
        rows: ArrayLike,
        numerators: ArrayLike,
        denominators: ArrayLike = 1,
        parts: ArrayLike = 0,
    ) -> Self:
        """Broadcast the arguments, drop entries with a zero denominator and renumber the parts."""
        rows, numerators, denominators, parts = np.broadcast_arrays(
            rows, numerators, denominators, parts
        )
        is_counted = denominators > 0
        return cls(
            rows[is_counted].astype(np.int64),
            numerators[is_counted].astype(np.float64),
            denominators[is_counted].astype(np.float64),
            np.unique(parts[is_counted], return_inverse=True)[1],
        )

    @property
    def value(self) -> float:
        numerators, denominators = self._sum_by_key(self.parts)
        return float(np.mean(numerators / denominators)) if len(self.rows) else 0.0

    def compute_influence(self, group_ids: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return, for each group of rows, `value` minus the value without that group.

        `group_ids` maps each row index to its group. This is the jackknife, computed in one pass.
        A derivative would be 0 for a rare class whose rows are all correct or all incorrect.
        """
        part_numerators, part_denominators = self._sum_by_key(self.parts)
        part_values = part_numerators / part_denominators
        part_count, group_count = len(part_values), group_ids.max() + 1

        # A cell is a (group, part) pair that has at least one entry.
        cells, cell_indices = np.unique(
            group_ids[self.rows] * part_count + self.parts, return_inverse=True
        )
        cell_groups, cell_parts = np.divmod(cells, part_count)
        cell_numerators, cell_denominators = self._sum_by_key(cell_indices)

        remaining_denominators = part_denominators[cell_parts] - cell_denominators
        is_part_nonempty = remaining_denominators > 1e-9
        remaining_part_values = np.divide(
            part_numerators[cell_parts] - cell_numerators,
            remaining_denominators,
            np.zeros(len(cells)),
            where=is_part_nonempty,
        )
        remaining_sums = part_values.sum() + np.bincount(
            cell_groups, remaining_part_values - part_values[cell_parts], group_count
        )
        empty_part_counts = np.bincount(cell_groups, ~is_part_nonempty, group_count)
        return self.value - remaining_sums / np.maximum(1, part_count - empty_part_counts)

    def _sum_by_key(self, keys: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        return np.bincount(keys, self.numerators), np.bincount(keys, self.denominators)
