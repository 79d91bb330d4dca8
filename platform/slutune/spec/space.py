"""The search space: each parameter of a method is a fixed value, a range or a list of choices."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from slutune.core.config import Config, get_config_keys, parse_config
from slutune.core.errors import UserError, suggest_name
from slutune.data.config import DataConfig
from slutune.methods.base import Params

_MAX_PEAK_SAMPLES = 16

type ParamValues = dict[str, Any]
"""Parameter values by their names in the spec."""


class _RangeConfig(Config):
    low: float
    high: float
    log: bool = False
    step: float | None = None


@dataclass(frozen=True)
class Range:
    """A numeric interval that includes both bounds."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    """None for a continuous range. An integer parameter has an integer step."""

    @property
    def size(self) -> float:
        return math.inf if self.step is None else round((self.high - self.low) / self.step) + 1

    @property
    def values(self) -> Sequence[Any]:
        assert self.step is not None
        return [self.find_nearest(self.low + index * self.step) for index in range(int(self.size))]

    def to_spec_entry(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value or key in ("low", "high")}

    def find_nearest(self, value: float | None) -> float:
        """Clamp `value` to the bounds and round it to a step. None means no limit: `high`."""
        value = self.high if value is None else min(max(value, self.low), self.high)
        if self.step is None:
            return value
        return round(self.low + round((value - self.low) / self.step) * self.step, 12)

    def __str__(self) -> str:
        step = f", in steps of {self.step:g}" if self.step not in (None, 1) else ""
        return f"{self.low:g} to {self.high:g}{step}{', log scale' if self.log else ''}"


@dataclass(frozen=True)
class Choices:
    """The values of a categorical parameter."""

    values: Sequence[Any]

    @property
    def size(self) -> float:
        return len(self.values)

    def to_spec_entry(self) -> list[Any]:
        return list(self.values)

    def find_nearest(self, value: Any) -> Any:
        """Return `value` if it is a choice, else the nearest number, else the first choice."""
        if value in self.values:
            return value
        if all(isinstance(item, int | float) for item in (value, *self.values)):
            return min(self.values, key=lambda choice: abs(choice - value))
        return self.values[0]

    def __str__(self) -> str:
        return f"one of {', '.join(map(str, self.values))}"


type Dimension = Range | Choices


@dataclass(frozen=True)
class SearchSpace:
    defaults: ParamValues
    """The paper's value of every parameter."""
    fixed: ParamValues
    searched: dict[str, Dimension]

    @property
    def size(self) -> float:
        """The number of distinct samples, which is infinite with a continuous range."""
        return math.prod(dimension.size for dimension in self.searched.values())

    def get_default_sample(self) -> ParamValues:
        """Return the value nearest to `defaults` for each searched parameter."""
        return {
            name: dimension.find_nearest(self.defaults[name])
            for name, dimension in self.searched.items()
        }

    def get_peak_samples(self) -> list[ParamValues]:
        """Return the samples among which is the one that needs the most memory or stages.

        Numbers are at their maximum. Other choices have no order, so all of their combinations are
        included or, if there are too many, all that differ from the first sample in one parameter.
        """
        values = {name: _get_peak_values(dimension) for name, dimension in self.searched.items()}
        if math.prod(map(len, values.values())) <= _MAX_PEAK_SAMPLES:
            combinations = itertools.product(*values.values())
            return [dict(zip(values, row, strict=True)) for row in combinations]
        first_sample = {name: choices[0] for name, choices in values.items()}
        variations = (
            first_sample | {name: value}
            for name, choices in values.items()
            for value in choices[1:]
        )
        return [first_sample, *variations]

    def resolve_params(self, sampled_params: ParamValues) -> ParamValues:
        """Merge `sampled_params` with the fixed values, in the order of the method's fields.

        A searched parameter that was inactive, and so not sampled, has its default sample's value.
        """
        values = self.fixed | self.get_default_sample() | sampled_params
        return {name: values[name] for name in self.defaults}


def build_search_space(params_class: type[Params], entries: Mapping[str, Any]) -> SearchSpace:
    """Validate `entries`, a spec's `params` section, against the fields of `params_class`."""
    defaults = params_class().model_dump()
    fixed, searched = dict(defaults), {}
    for name, entry in entries.items():
        if name in get_config_keys(DataConfig):
            raise UserError(f"params.{name} belongs under data: write data.{name}.")
        if name not in defaults:
            raise UserError(f"params.{name} is not a parameter. {suggest_name(name, defaults)}")
        if isinstance(entry, dict):
            dimension: Dimension = _parse_range(params_class, name, entry)
        else:
            values = entry if isinstance(entry, list) else [entry]
            dimension = _parse_choices(params_class, name, values)
        if dimension.size == 1:
            fixed[name] = dimension.values[0]
        else:
            searched[name] = dimension
            del fixed[name]
    in_field_order = {name: searched[name] for name in defaults if name in searched}
    return SearchSpace(defaults, fixed, in_field_order)


def _parse_value(params_class: type[Params], name: str, value: Any) -> Any:
    return parse_config(params_class, {name: value}, "params").model_dump()[name]


def _parse_choices(params_class: type[Params], name: str, values: list[Any]) -> Choices:
    if not values:
        raise UserError(f"params.{name} is an empty list. List at least one choice.")
    parsed_values = (_parse_value(params_class, name, value) for value in values)
    return Choices(tuple(dict.fromkeys(parsed_values)))


def _parse_range(params_class: type[Params], name: str, entry: dict[str, Any]) -> Range:
    key = f"params.{name}"
    config = parse_config(_RangeConfig, entry, key)
    keys = get_config_keys(params_class)
    annotation = dict(zip(keys, params_class.model_fields.values(), strict=True))[name].annotation
    if not {int, float} & {annotation, *get_args(annotation)}:
        raise UserError(f"{key} is not numeric, so it cannot have a range. List its choices.")
    if config.low >= config.high:
        raise UserError(
            f"{key}: low ({config.low:g}) must be below high ({config.high:g}). "
            "Swap them, or set one value to fix the parameter."
        )
    low, high = (_parse_value(params_class, name, bound) for bound in (config.low, config.high))
    if config.log and low <= 0:
        raise UserError(f"{key}: a log range must start above 0, but low is {low:g}.")
    if config.step is None:
        return Range(low, high, config.log, 1 if isinstance(low, int) else None)
    step = type(low)(config.step)
    if config.log:
        raise UserError(f"{key}: a range takes log or step, not both.")
    if step != config.step or step <= 0 or not _is_close_to_integer((high - low) / step):
        step_type = "integer" if isinstance(low, int) else "number"
        raise UserError(
            f"{key}: step ({config.step:g}) must be a positive {step_type} that divides the range "
            f"from {low:g} to {high:g}."
        )
    return Range(low, high, step=step)


def _is_close_to_integer(number: float) -> bool:
    return math.isfinite(number) and math.isclose(number, round(number))


def _get_peak_values(dimension: Dimension) -> list[Any]:
    """Return the largest number, then `True`, which usually enables work, then other choices."""
    if isinstance(dimension, Range):
        return [dimension.high]
    numbers = [value for value in dimension.values if type(value) in (int, float)]
    other_values = [value for value in dimension.values if type(value) not in (int, float)]
    return sorted(numbers)[-1:] + sorted(other_values, key=lambda value: value is not True)
