"""Assigns roles (text, ASR hypothesis, intent, ...) to columns by their names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from slutune.core.errors import UserError, suggest_name
from slutune.core.formatting import format_names
from slutune.data.config import ColumnsConfig
from slutune.data.raw_table import validate_column_count

NO_COLUMN = "none"
"""The value of a `data.columns` key that disables its role."""
COLUMN_NAMES_BY_ROLE = {
    "text": (
        *("text", "utterance", "utt", "sentence", "transcript", "transcription", "reference"),
        "golden",
    ),
    "intent": ("intent", "label"),
    "scenario": ("scenario",),
    "action": ("action",),
    "slots": (
        *("annotation", "annot_utt", "sentence_annotation", "slots", "slot_labels", "slot_tags"),
        *("bio", "bio_tags", "tags"),
    ),
    "tokens": ("tokens",),
    "pos": ("pos",),
    "split": ("split", "partition"),
    "id": ("sentence_id", "slurp_id", "id", "u_id", "utterance_id"),
    "language": ("language", "lang", "locale"),
}
CONVERSATION_ID_NAMES = ("conversation_id", "dialogue_id", "dialog_id", "call_id")
FALLBACK_NAMES_BY_ROLE = {
    "text": (
        *("human_transcript", "human_transcription", "manual_transcript", "manual_transcription"),
        *("gold_transcript", "reference_transcript", "corrected_transcript"),
    ),
    "intent": ("intent_name", "intent_label", "category", "class", "intents", "labels"),
    "slots": ("entities", "spans", "iob", "iob_tags"),
    "id": CONVERSATION_ID_NAMES,
}
"""The first of these is used if no column has a name in `COLUMN_NAMES_BY_ROLE`."""
UTTERANCE_ROLES = ("text", "asr", "tokens")
"""A table must have a column with at least one of these roles."""
NBEST_NAME_PATTERN = re.compile(r"(.*_)?(n_?best|hypotheses|hyps)(_.*)?|(asr_)?alternatives")
SCORE_WORDS = {"score", "scores", "confidence", "confidences", "conf", "prob", "probs", "logprob"}

# Several candidates for these roles are redundant, not ambiguous, so the first match is used.
_FIRST_MATCH_ROLES = ("slots", "id")
_ROLE_BY_COLUMN_NAME, _ROLE_BY_FALLBACK_NAME = (
    {name: role for role, names in names_by_role.items() for name in names}
    for names_by_role in (COLUMN_NAMES_BY_ROLE, FALLBACK_NAMES_BY_ROLE)
)
# With a reference column, these contain ASR hypotheses.
_TRANSCRIPT_NAMES = ("transcript", "transcription")

_ASR_NAME_PATTERN = re.compile(r"(.*_)?(asr|hypothesis|hyp)\d*(_.*)?|google|wav2vec2|whisper")
# Columns such as `asr_confidence` hold metadata of a hypothesis, not its text.
_ASR_METADATA_PATTERN = re.compile(
    r"(^|_)(conf(idence)?|score|prob(ability)?|logprob|[wc]er|errors?|ok|correct|has|is|id|model|"
    r"engine|system|provider|vendor|source|name|version|lang(uage)?|time|ms|duration|latency|"
    r"len(gth)?|count|status|file|path|intent|label|slots|tags)(_|$)"
)
_NBEST_METADATA_PATTERN = re.compile(
    r"(^|_)(scores|confidences|probs|logprobs|size|num|max|index|rank)(_|$)|^n_(?!best)"
)
_RANKED_NAME_PATTERN = re.compile(
    r"(?P<stem>.*?[^_])(?P<separator>_?)(?P<rank>\d{1,3})(_text|_transcript)?"
)
_RANKED_STEM_PATTERN = re.compile(r"(.*_)?(asr|hypothesis|hyp|n_?best)|alt|alternative")


@dataclass(frozen=True)
class AsrColumns:
    """The output of one recognizer: one column, or one column for each rank of an N-best list."""

    text_names: list[str]
    score_names: list[str] = field(default_factory=list)
    """Empty, or one for each of `text_names`."""


@dataclass(frozen=True)
class ColumnMapping:
    """The normalized names of the columns that are read from one raw table."""

    names_by_role: dict[str, str]
    """The roles that have exactly one column, except `asr`."""
    asr_columns: dict[str, AsrColumns]
    """The keys are recognizer names: a column's name, or the stem of numbered columns."""
    intent_parts: list[str] = field(default_factory=list)
    """The columns whose values are joined to form the intent, if there are several."""
    splits_by_flag: dict[str, str] = field(default_factory=dict)
    """Maps each boolean split column to the split of the rows in which it is true."""

    @property
    def role_name_pairs(self) -> list[tuple[str, str]]:
        return [
            *self.names_by_role.items(),
            *(("intent", name) for name in self.intent_parts),
            *(("split", name) for name in self.splits_by_flag),
            *(
                ("asr", name)
                for columns in self.asr_columns.values()
                for name in (*columns.text_names, *columns.score_names)
            ),
        ]

    @property
    def used_names(self) -> list[str]:
        return [name for _, name in self.role_name_pairs]


@lru_cache(4096)
def normalize_column_name(name: str) -> str:
    """Normalize case, whitespace and separators: ` Slot-Labels` becomes `slot_labels`."""
    name = name.encode(errors="replace").decode()  # a JSON key can contain a lone surrogate
    return re.sub(r"[\s.-]+", "_", unicodedata.normalize("NFKC", name).strip().lower())


def get_column_indices(header: Sequence[str], config: ColumnsConfig, file: str) -> dict[str, int]:
    """Map each nonempty normalized name in `header` to the index of its first occurrence."""
    validate_column_count(file, len(header))
    column_indices: dict[str, int] = {}
    for index, name in enumerate(map(normalize_column_name, header)):
        if name in column_indices and get_role(name, config):
            raise UserError(f"{file} has two columns named '{name}'. Rename one.")
        if name:
            column_indices.setdefault(name, index)
    return column_indices


def get_role(name: str, config: ColumnsConfig) -> str | None:
    """Return the role that a column with the normalized name `name` is a candidate for."""
    if role := _get_configured_roles(config).get(name) or _ROLE_BY_COLUMN_NAME.get(name):
        return role
    if config.is_format_1:
        is_asr = _ASR_NAME_PATTERN.fullmatch(name) and not _ASR_METADATA_PATTERN.search(name)
        return "asr" if is_asr else None
    is_asr = _is_asr_name(name) or _parse_ranked_name(name, config) is not None
    return "asr" if is_asr else _ROLE_BY_FALLBACK_NAME.get(name)


def get_selected_asr_column(config: ColumnsConfig) -> str | None:
    """Return the normalized name of the ASR column that `config` selects for training."""
    if config.asr and (name := normalize_column_name(config.asr[0])) != NO_COLUMN:
        return name
    return None


def resolve_columns(
    names: Sequence[str], config: ColumnsConfig, file: str, response_names: Sequence[str] = ()
) -> ColumnMapping:
    """Assign roles to the normalized column `names`. `config` takes precedence over detection.

    `response_names` are ASR columns whatever their names, because they hold a service's responses.
    """
    configured_roles = _get_configured_roles(config)
    unassigned_names = [name for name in names if name not in configured_roles]
    detected_asr_names = [
        name
        for name in unassigned_names
        if name in response_names or get_role(name, config) == "asr"
    ]
    unassigned_names = [name for name in unassigned_names if name not in response_names]
    if _has_human_transcript(names, config):
        transcript_names = [name for name in _TRANSCRIPT_NAMES if name in unassigned_names]
        unassigned_names = [name for name in unassigned_names if name not in transcript_names]
        if not detected_asr_names and not config.asr:
            detected_asr_names = transcript_names
    columns_by_role = {
        role: _resolve_role(role, names, unassigned_names, config, file)
        for role in COLUMN_NAMES_BY_ROLE
    }
    asr_names = [name for name in map(normalize_column_name, config.asr) if name in names]
    if not config.asr or (len(config.asr) == 1 and get_selected_asr_column(config)):
        asr_names += detected_asr_names
    if not (columns_by_role["text"] or columns_by_role["tokens"] or asr_names):
        raise UserError(
            f"{file} has no column of utterances. Its columns: {format_names(names)}. Select one "
            "with data.columns.text, or add a header such as text,asr,intent."
        )
    return ColumnMapping(
        {role: columns[0] for role, columns in columns_by_role.items() if len(columns) == 1},
        _group_ranked_columns(asr_names, names, config),
        columns_by_role["intent"] if len(columns_by_role["intent"]) > 1 else [],
    )


def drop_absent_columns(config: ColumnsConfig, names: Sequence[str]) -> ColumnsConfig:
    """Return `config` with detection for each role, except `asr`, whose columns `names` lacks."""
    defaults = ColumnsConfig()
    return config.model_copy(
        update={
            role: getattr(defaults, role)
            for role in COLUMN_NAMES_BY_ROLE
            if any(
                normalize_column_name(name) not in (*names, NO_COLUMN)
                for name in config.get_names(role)
            )
        }
    )


def validate_configured_columns(
    config: ColumnsConfig, roles: Sequence[str], names: Sequence[str], file: str
) -> None:
    """Raise UserError if `config` sets one of `roles` to a column that is not in `names`."""
    for role in roles:
        for configured_name in config.get_names(role):
            if (name := normalize_column_name(configured_name)) not in (*names, NO_COLUMN):
                raise UserError(
                    f"data.columns.{role} is '{configured_name}', but {file} has no such column. "
                    + suggest_name(name, names[:100])
                )


def _resolve_role(
    role: str,
    names: Sequence[str],
    unassigned_names: Sequence[str],
    config: ColumnsConfig,
    file: str,
) -> list[str]:
    if configured_names := config.get_names(role):
        validate_configured_columns(config, [role], names, file)
        return [name for name in map(normalize_column_name, configured_names) if name in names]
    candidates = [name for name in COLUMN_NAMES_BY_ROLE[role] if name in unassigned_names]
    if role == "text" and not candidates:
        # With inline slot annotations, data.columns.slots names the text column itself.
        slots_name = normalize_column_name(config.slots or NO_COLUMN)
        if slots_name in COLUMN_NAMES_BY_ROLE[role] and slots_name in names:
            return [slots_name]
    if len(candidates) > 1 and role not in _FIRST_MATCH_ROLES:
        raise UserError(
            f"{file} has several columns that could be the {role}: {format_names(candidates)}. "
            f"Select one with data.columns.{role}, such as "
            f"--set data.columns.{role}={candidates[0]}."
        )
    has_intent_parts = role == "intent" and all(
        getattr(config, part) or part in names for part in ("scenario", "action")
    )
    if not config.is_format_1 and not has_intent_parts:
        fallback_names = FALLBACK_NAMES_BY_ROLE.get(role, ())
        candidates += [name for name in fallback_names if name in unassigned_names]
    return candidates[:1]


def _has_human_transcript(names: Sequence[str], config: ColumnsConfig) -> bool:
    text_names = [normalize_column_name(config.text)] if config.text else names
    return not config.is_format_1 and not set(text_names).isdisjoint(FALLBACK_NAMES_BY_ROLE["text"])


def _is_asr_name(name: str) -> bool:
    is_match = _ASR_NAME_PATTERN.fullmatch(name) or NBEST_NAME_PATTERN.fullmatch(name)
    is_metadata = _ASR_METADATA_PATTERN.search(name) or _NBEST_METADATA_PATTERN.search(name)
    return bool(is_match and not is_metadata)


def _parse_ranked_name(name: str, config: ColumnsConfig) -> tuple[str, int] | None:
    """Return the stem and the rank of a name such as `hyp2` or `asr_google_2`, but not `asr_v2`."""
    if config.is_format_1 or not (match := _RANKED_NAME_PATTERN.fullmatch(name)):
        return None
    stem = match["stem"]
    is_asr = (
        (_RANKED_STEM_PATTERN.fullmatch(stem) and not _ASR_METADATA_PATTERN.search(stem))
        or (match["separator"] and _is_asr_name(stem))
        or stem == get_selected_asr_column(config)
    )
    return (stem, int(match["rank"])) if is_asr else None


def _group_ranked_columns(
    asr_names: list[str], names: Sequence[str], config: ColumnsConfig
) -> dict[str, AsrColumns]:
    """Merge consecutively numbered columns into one recognizer, unless `config` names one."""
    ranks_by_stem: dict[str, dict[str, int]] = defaultdict(dict)
    for name in asr_names:
        if stem_and_rank := _parse_ranked_name(name, config):
            ranks_by_stem[stem_and_rank[0]][name] = stem_and_rank[1]
    asr_columns = {name: AsrColumns([name]) for name in asr_names}
    for stem, ranks in ranks_by_stem.items():
        first_rank = min(ranks.values())
        is_consecutive = sorted(ranks.values()) == list(range(first_rank, first_rank + len(ranks)))
        if stem in asr_names and first_rank == 2:  # asr, asr_2, asr_3
            ranks[stem] = first_rank = 1
        is_configured = not ranks.keys().isdisjoint(_get_configured_roles(config))
        if len(ranks) < 2 or first_rank > 1 or not is_consecutive or is_configured:
            continue
        text_names = sorted(ranks, key=ranks.__getitem__)
        score_names_by_rank = _find_score_columns(stem, names)
        score_names = [score_names_by_rank.get(ranks[name], "") for name in text_names]
        for name in text_names:
            del asr_columns[name]
        recognizer = f"{stem}_nbest" if stem in asr_columns else stem
        asr_columns[recognizer] = AsrColumns(text_names, score_names if all(score_names) else [])
    return asr_columns


def _find_score_columns(stem: str, names: Sequence[str]) -> dict[int, str]:
    """Map each rank to a name such as `score_2`, `asr_2_score` or `asr_confidence_2`."""
    names_by_rank = {}
    for name in sorted(names, key=lambda name: stem in name):  # A name with the stem overrides.
        match sorted(re.findall(r"[a-z]+|[0-9]{1,3}", name.replace(stem, "", 1))):
            case [rank, word] if rank.isdigit() and word in SCORE_WORDS:
                names_by_rank[int(rank)] = name
    return names_by_rank


def _get_configured_roles(config: ColumnsConfig) -> dict[str, str]:
    """Map each normalized column name in `config` to its role."""
    return {
        normalize_column_name(name): role
        for role in (*COLUMN_NAMES_BY_ROLE, "asr")
        for name in config.get_names(role)
    }
