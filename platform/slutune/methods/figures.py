"""The charts that a method can add to the report, as serializable data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dot:
    """One point of a scatter plot."""

    x: float
    y: float
    colour: str
    """A category name. Points with the same name have the same color."""
    shape: str
    """A category name. Points with the same name have the same marker."""
    text: str
    """The tooltip."""


@dataclass(frozen=True)
class Figure:
    """A bar chart or a scatter plot."""

    title: str
    caption: str
    bars: Mapping[str, float] = field(default_factory=dict)
    """The value of each bar by its label, as a fraction between 0 and 1."""
    dots: Sequence[Dot] = ()
