"""Removes the tags that recognizers and corpora write for sounds that are not speech.

Brackets also enclose real words, as in `play Help (live)`, so a vocabulary identifies the tags.
"""

import regex

TAG_START_PATTERN = regex.compile(r"[\[(<{*♩-♬🎵🎶]|>>|\+\+|%[Hh]")
"""Every tag starts with a match of this pattern."""

_MAX_TAG_WORDS = 5
_EVENT_WORD_PATTERN = regex.compile(
    r"""
      music | noises? | silence | sounds? | static | applause | laughter | speech | audio | pause
    | inaudible | unintelligible | indistinct | indiscernible | crosstalk | hesitation | throat
    | unk | sil | spn | nsn | oov | nospeech | nonspeech | lipsmack | footsteps | speaking
    | (?: laugh | cough | sigh | gasp | groan | grunt | sniff | yawn | cheer | scream | mumbl | beep
        | chuckl | giggl | sneez | sniffl | whistl | breath | inhal | exhal | chatter | murmur
        | bark | chirp | buzz | knock | click | clack | rustl | rumbl | creak | honk | snor | howl
        | clapp? | humm? | sobb? | slamm? ) (?: e | e?s | ing )?
    | crying | ringing | rings | typing | blowing | revving | closes | opens | singing
    | cries | speaks | vibrates | vibrating
    | musik | musique | m[uú]sica | muziek | музыка | 音楽 | 音乐 | 音樂 | 음악 | संगीत
    | applaus | applaudissements | aplausos | applausi | аплодисменты | 拍手 | 掌声 | 박수
    | rires | risas | risos | смех | 笑
    """,
    regex.VERBOSE,
)
# The sources of sounds. Inside a sentence, these form a tag only with an event word.
_SOURCE_WORD_PATTERN = regex.compile(
    r"""
      bab(?:y|ies) | (?: dog | bird | door | engine | keyboard | bell | siren ) s?
    | wind | water | rain | thunder | audience | crowd | foreign
    """,
    regex.VERBOSE,
)
_MODIFIER_WORD_PATTERN = regex.compile(
    r"""
      background | blank | no | non | spoken | vocalized | loud(?:ly)? | soft(?:ly)? | gentle
    | upbeat | dramatic | playing | plays | continues | clears | clearing | phone | people | long
    | heavy | heavily | deeply | language | in | a | and | of
    """,
    regex.VERBOSE,
)
_TOKEN_PATTERN = regex.compile(
    r"""
      <\|[\w.]+\|>                                                       # Whisper: <|en|>
    | </?(?:s|pad|eps|blank|blk|comma|period|questionmark|exclamationpoint|other)>
    | %hesitation\b
    | >>+                                                               # a change of speaker
    | [♩-♬🎵🎶]\ufe0f?
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
# Slot markup does not match: `[type : value]` has a colon, and `[value](type)` has two groups.
_GROUP_PATTERN = regex.compile(
    r"""
      \[ (?&content) (?: (?<=\ ) [0-9]+ (?::[0-9]{2})+ )? \] (?![({])    # [inaudible 01:02]
    | (?<!\]) \( (?&content) \)
    | < (?&content) > | \{ (?&content) \} | \*{1,2} (?&content) \*{1,2} | \+\+ (?&content) \+\+
    (?(DEFINE) (?<content> [\p{L}\p{M}_\ ,.'/-]{1,60} ))
    """,
    regex.VERBOSE,
)
_WORD_PATTERN = regex.compile(r"[\p{L}\p{M}]+")
# `[sound of silence]` is a title: a recognizer writes `[silence]` or `[music]` for these events.
_TITLE_PATTERN = regex.compile(r"\bof (?:silence|music)\b", regex.IGNORECASE)


def remove_non_speech_tags(text: str) -> str:
    """Replace each tag, such as `[Music]`, `(door closes)`, `<unk>` or `♪`, with a space."""
    if not TAG_START_PATTERN.search(text):
        return text
    text = _TOKEN_PATTERN.sub(" ", text)
    is_isolated = not any(map(str.isalnum, _GROUP_PATTERN.sub("", text)))
    return _GROUP_PATTERN.sub(
        lambda group: " " if is_tag(group[0], is_isolated) else group[0], text
    )


def is_tag(group: str, is_isolated: bool = False) -> bool:
    """Return whether `group`, which includes its brackets, describes a sound.

    `is_isolated` means that the text has no word outside brackets. Whisper describes any sound in
    that form, so less evidence is required.
    """
    words = _WORD_PATTERN.findall(group.lower())
    if not 0 < len(words) <= _MAX_TAG_WORDS:
        return False
    if not is_isolated and _TITLE_PATTERN.search(group):
        return False
    has_event = any(map(_EVENT_WORD_PATTERN.fullmatch, words))
    if not is_isolated:
        patterns = (_EVENT_WORD_PATTERN, _SOURCE_WORD_PATTERN, _MODIFIER_WORD_PATTERN)
        return has_event and all(any(p.fullmatch(word) for p in patterns) for word in words)
    # Sources, and optionally a participle: `(thunder)`, `(water running)`.
    nouns = words[:-1] if len(words) > 1 and words[-1].endswith("ing") else words
    is_source = all(map(_SOURCE_WORD_PATTERN.fullmatch, nouns))
    return has_event or is_source or (group[0] == "[" and len(words) <= 2)
