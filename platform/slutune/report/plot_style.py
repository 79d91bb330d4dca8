"""The types, colors and layout that the report's Plotly charts share."""

import html
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from slutune.results.formatting import format_metric_name

type Chart = dict[str, Any]
"""A Plotly figure, with the keys `data` and `layout`."""
type Trace = dict[str, Any]
type Layout = dict[str, Any]

BLUE, GRAY, ORANGE = "#2563a8", "#a9b1bb", "#d9622b"
COLORS = [BLUE, ORANGE, "#2f9366", "#8a56b0", "#b8962e", "#555e68"]


def build_score_layout(objective: str, x_title: str) -> Layout:
    layout = build_layout(x_title, format_objective_title(objective), height=300)
    # If all scores are equal, Plotly's automatic range extends 1 above and below them.
    layout["yaxis"]["autorangeoptions"] = {"clipmin": -0.03, "clipmax": 1.03}
    return layout


def format_objective_title(objective: str) -> str:
    return f"dev {format_metric_name(objective)}"


def build_layout(x_title: str, y_title: str, height: int) -> Layout:
    axis_style = {"automargin": True, "gridcolor": "#eceff2", "zeroline": False}
    return {
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#333"},
        "hovermode": "closest",
        "xaxis": {**axis_style, "title": {"text": x_title}},
        "yaxis": {**axis_style, "title": {"text": y_title}},
    }


def assign_styles(categories: Iterable[str], styles: Sequence[str]) -> dict[str, str]:
    """Map each distinct category to the next style, cycling through `styles`."""
    return dict(zip(dict.fromkeys(categories), itertools.cycle(styles)))


def escape_label(text: str) -> str:
    """Escape `text`, because Plotly interprets some HTML tags in labels."""
    return html.escape(text, quote=False)
