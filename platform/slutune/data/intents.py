"""Builds the intent from one or several columns, and marks the out-of-scope rows."""

import re
import unicodedata
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import UserError, suggest_name
from slutune.core.formatting import format_count, format_names
from slutune.data import arrays
from slutune.data.cells import read_string_column
from slutune.data.raw_table import RawTable
from slutune.data.table import OUT_OF_SCOPE_COLUMN, get_intents, replace_column, update_metadata
from slutune.text.normalization import normalize_text

_SEPARATOR = "_"
# It is matched in lowercase and without punctuation. A joined intent may repeat the label.
_OUT_OF_SCOPE_PATTERN = re.compile(
    r"(oos|ood|outofscope|outofdomain)+|nonodesdetected|nlufallback|(amazon|default)?fallbackintent"
)
# Rasa names the variants of a retrieval intent `intent/response_key`.
_RASA_OUT_OF_SCOPE_PREFIX = "out_of_scope/"


def parse_intents(
    raw_table: RawTable, columns_by_role: dict[str, pa.Array], part_names: Sequence[str]
) -> dict[str, pa.Array]:
    """Return the intent, scenario and action columns.

    The intent joins the columns `part_names`, if there are any, and defaults to `scenario_action`.
    """
    nulls = pa.nulls(len(raw_table), pa.string())
    labels = {
        role: _normalize_labels(columns_by_role.get(role, nulls))
        for role in ("intent", "scenario", "action")
    }
    if part_names:
        labels["intent"] = _join_intent_parts(raw_table, part_names)
    elif "intent" not in columns_by_role and {"scenario", "action"} <= columns_by_role.keys():
        scenarios, actions = labels["scenario"], labels["action"]
        raw_table.add_row_errors(
            arrays.is_nonempty(scenarios) != arrays.is_nonempty(actions),
            lambda _: "the row has only one of scenario and action. Set both or neither.",
        )
        labels["intent"] = pc.binary_join_element_wise(scenarios, actions, _SEPARATOR)
    return labels


def _normalize_labels(cells: pa.Array) -> pa.Array:
    return arrays.map_distinct(cells, lambda label: unicodedata.normalize("NFC", label) or None)


def _join_intent_parts(raw_table: RawTable, part_names: Sequence[str]) -> pa.Array:
    """Join each row's nonempty parts. Raise UserError if different parts give the same intent."""
    parts = [
        _normalize_labels(read_string_column(raw_table, name, "intent")) for name in part_names
    ]
    keys = pc.binary_join_element_wise(*(part.fill_null("") for part in parts), "\0")
    keys_by_intent: dict[str, str] = {}

    def join_parts(key: str) -> str | None:
        intent = _SEPARATOR.join(filter(None, key.split("\0")))
        if (other_key := keys_by_intent.setdefault(intent, key)) != key:
            first_parts, second_parts = other_key.split("\0"), key.split("\0")
            raise UserError(
                f"{raw_table.file}: data.columns.intent joins both {first_parts!r:.100} and "
                f"{second_parts!r:.100} to the intent {intent!r:.100}. Rename one of the values."
            )
        return intent or None

    return arrays.map_distinct(keys, join_parts)


def mark_out_of_scope_rows(table: pa.Table, configured_labels: Sequence[str]) -> pa.Table:
    """Move `configured_labels`, or else the default labels, to `OUT_OF_SCOPE_COLUMN`."""
    intents = get_intents(table)
    labels = [unicodedata.normalize("NFC", label.strip()) for label in configured_labels]
    warnings = [
        f"data.out_of_scope_label is {label!r:.60}, but no row has that intent. "
        + suggest_name(label, intents[:100])
        for label in labels
        if label not in (*intents, "none")
    ]
    labels = labels or [
        intent
        for intent in intents
        if _OUT_OF_SCOPE_PATTERN.fullmatch(re.sub(r"[\W_]", "", normalize_text(intent)))
        or intent.startswith(_RASA_OUT_OF_SCOPE_PREFIX)
    ]
    is_out_of_scope = arrays.is_in(table["intent"], labels)
    if not is_out_of_scope.any():
        return update_metadata(table, *warnings)
    if not configured_labels:
        warnings.append(
            f"The label {format_names(labels)} marks "
            f"{format_count(int(is_out_of_scope.sum()), 'out-of-scope row')}. To train on it as an "
            "intent, set data.out_of_scope_label to none."
        )
    for name in ("intent", "scenario", "action"):
        table = replace_column(table, name, arrays.nullify_unless(table[name], ~is_out_of_scope))
    table = table.append_column(OUT_OF_SCOPE_COLUMN, pa.array(is_out_of_scope))
    return update_metadata(table, *warnings)


def qualify_ambiguous_intents(table: pa.Table) -> pa.Table:
    """Apply `prefix_scenarios` if one intent name occurs under several scenarios."""
    if table["scenario"].null_count == len(table):
        return table
    rows = table.select(["intent", "scenario"]).filter(_get_unprefixed_mask(table))
    counts = rows.group_by("intent").aggregate([("scenario", "count_distinct")])
    if not (names := get_intents(counts.filter(pc.greater(counts["scenario_count_distinct"], 1)))):
        return table
    return update_metadata(
        prefix_scenarios(table),
        f"These intents occur under several scenarios: {format_names(names)}. Intents are "
        "therefore named scenario_intent. To merge them, set data.columns.scenario to none.",
    )


def prefix_scenarios(table: pa.Table) -> pa.Table:
    """Rename each intent to `scenario_intent`, unless it already starts with its scenario."""
    is_renamed = _get_unprefixed_mask(table)
    intents, actions = table["intent"], table["action"]
    qualified_intents = pc.binary_join_element_wise(table["scenario"], intents, _SEPARATOR)
    table = replace_column(table, "intent", pc.if_else(is_renamed, qualified_intents, intents))
    actions = pc.coalesce(actions, arrays.nullify_unless(intents, is_renamed))
    return replace_column(table, "action", actions)


def _get_unprefixed_mask(table: pa.Table) -> arrays.Mask:
    """Return the mask of the rows with a scenario, whose intent starts with none of its own."""
    pairs = table.select(["intent", "scenario"]).drop_null().group_by(["intent", "scenario"])
    prefixed_intents = {
        pair["intent"]
        for pair in pairs.aggregate([]).to_pylist()
        if re.match(rf"{re.escape(pair['scenario'])}[\W_]", pair["intent"], re.IGNORECASE)
    }
    has_both = arrays.is_nonempty(table["intent"]) & arrays.is_nonempty(table["scenario"])
    return has_both & ~arrays.is_in(table["intent"], prefixed_intents)
