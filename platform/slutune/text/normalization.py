"""Text normalization, shared by training, the word error rate and prediction.

Sweeps and models store their version, and their data hash depends on it. A change to the output
therefore needs a new version.
"""

import unicodedata
from typing import Final, Literal

import regex

from slutune.text.non_speech import TAG_START_PATTERN, remove_non_speech_tags

Normalization = Literal["spoken-1", "spoken-2"]
"""`spoken-2` also preserves quantities and removes non-speech tags."""
FORMAT_1_NORMALIZATION: Final = "spoken-1"
LATEST_NORMALIZATION: Final = "spoken-2"

# Treebank-style references split "what's" into "what 's"; ASR hypotheses do not.
_CLITIC_SPACE_PATTERN = regex.compile(r"(?<=\w) +(?=(?:'(?:s|m|d|re|ve|ll)|n't)(?![\w']))")
_APOSTROPHE_PATTERN = regex.compile(r"[’‘ʼ`´]")
# Zero-width joiners (U+200C, U+200D) are kept, because Indic and Persian spelling uses them.
_FORMAT_CHARACTER_PATTERN = regex.compile(r"(?![\u200c\u200d])\p{Cf}")

_PRONOUNCED_PUNCTUATION = r"""
      (?<=[\p{L}\p{M}\d]) ' (?=\p{L})       # don't
    | (?<=\d) [.,:/] (?=\d)                 # 7:30
    | (?<![\p{L}\p{M}\p{N}]) - (?=\d)       # -5
    | [%&@\#]                               # pronounced as words
"""
_AMOUNT_START = r"\p{Sc}?\.?\d"
_QUANTITY_PUNCTUATION = rf"""
      (?<![\p{{L}}\p{{M}}\p{{N}}.]) \. (?=\d)                                   # .5
    | (?<![\p{{L}}\p{{M}}\p{{N}}]) - (?={_AMOUNT_START})                        # -$5
    | (?<=\d(?:e|[ap]m|st|nd|rd|th)?) - (?=-?{_AMOUNT_START})                   # 3-4, 1e-5
    | (?<=\d\ ) [-/] (?=\ -?{_AMOUNT_START})                                    # 5 - 3
    | (?<=\d) [‰٫٬]
"""
_PUNCTUATION_PATTERNS = {
    version: regex.compile(rf"(?:{retained})(*SKIP)(*FAIL) | [\p{{P}}\p{{Cc}}]", regex.VERBOSE)
    for version, retained in [
        ("spoken-1", _PRONOUNCED_PUNCTUATION),
        ("spoken-2", f"{_PRONOUNCED_PUNCTUATION} | {_QUANTITY_PUNCTUATION}"),
    ]
}

_SUPERSCRIPT_DIGIT = "[⁰¹²³⁴-⁹]"
# NFKC converts these characters to digits, which would merge with an adjacent number.
_NUMERAL_RULES = [
    (regex.compile(rf"(?<=\d)(?=[¼-¾⅐-⅞]|{_SUPERSCRIPT_DIGIT}+[⁄/][₀-₉])"), " "),
    (regex.compile(rf"(?<=\d)(?=[⁺⁻]?{_SUPERSCRIPT_DIGIT})|(?<=[A-Za-z])(?=[²³])"), "^"),
    (regex.compile(r"(?<=\d)(?=\p{No})|(?<=\p{No})(?=\d)"), " "),
]
_NUMERAL_PATTERN = regex.compile(r"\p{No}")
_OPERATOR_RULES = [
    (regex.compile(r"[⁄∕]"), "/"),
    (regex.compile(rf"(?<=\d) ?[‒–] ?(?=[-−]?{_AMOUNT_START})|(?<=\d)[—~〜](?=\d)"), "-"),
    (regex.compile(rf"[‐‒–]|(?<![\p{{L}}\p{{N}}])−(?={_AMOUNT_START})"), "-"),
    (regex.compile(r"(?<=\d) ?\* ?(?=-?\.?\d)"), " × "),
]
_OPERATOR_PATTERN = regex.compile(r"[⁄∕‐‒–—~〜−*]")
# A word that starts or ends with an operator can form one quantity with the adjacent word.
_OUTER_OPERATOR_PATTERN = regex.compile(r"(?<!\S)(?:[-/⁄∕‐](?!\S)|[‒–])|[‒–](?!\S)")


def normalize_text(text: str, version: Normalization = LATEST_NORMALIZATION) -> str:
    """Lowercase `text`, join clitics and remove unpronounced punctuation. Keep combining marks."""
    return normalize_folded_text(fold_text(text, version), version)


def fold_text(text: str, version: Normalization = LATEST_NORMALIZATION) -> str:
    """Unify apostrophes, remove Unicode format characters, apply NFKC and lowercase."""
    if text.isascii():
        return text.replace("`", "'").lower()
    text = _FORMAT_CHARACTER_PATTERN.sub("", _APOSTROPHE_PATTERN.sub("'", text))
    if version != FORMAT_1_NORMALIZATION and _NUMERAL_PATTERN.search(text):
        for pattern, replacement in _NUMERAL_RULES:
            text = pattern.sub(replacement, text)
    return unicodedata.normalize("NFKC", text).replace("İ", "i").lower()


def normalize_folded_text(text: str, version: Normalization) -> str:
    """Apply the rules that follow `fold_text`, and collapse whitespace."""
    if version != FORMAT_1_NORMALIZATION:
        text = remove_non_speech_tags(text)
        if _OPERATOR_PATTERN.search(text):
            for pattern, replacement in _OPERATOR_RULES:
                text = pattern.sub(replacement, text)
    if "'" in text:
        text = _CLITIC_SPACE_PATTERN.sub("", text)
    words = _PUNCTUATION_PATTERNS[version].sub(" ", text).split()
    return unicodedata.normalize("NFKC", " ".join(words))


def depends_on_context(folded_word: str) -> bool:
    """Return whether a rule may span the space before or after `folded_word`."""
    return bool(
        ("'" in folded_word and _CLITIC_SPACE_PATTERN.search(f"a {folded_word}"))
        or TAG_START_PATTERN.search(folded_word)
        or _OUTER_OPERATOR_PATTERN.search(folded_word)
    )
