"""Converts digits to English words, for a model whose training texts spell out numbers.

ASR systems differ: wav2vec 2.0 outputs "seven thirty" where Whisper outputs "7:30".
"""

import regex

from slutune.text.normalization import FORMAT_1_NORMALIZATION, LATEST_NORMALIZATION, Normalization

_MAX_CARDINAL_DIGITS = 9  # a longer number is spelled digit by digit
_SYMBOL_TO_WORD = {"$": "dollars", "€": "euros", "£": "pounds", "%": "percent"}
_NUMBER_PATTERN = regex.compile(
    r"""
    (?P<currency>[$€£])? (?P<minus>-)?
    (?: (?P<hour>[0-9]{1,2}) (?: : | \.(?=[0-9]{2}\ ?[ap]\ ?m\b) ) (?P<minute>[0-9]{2}) (?![0-9])
      | (?P<integer>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9]) | [0-9]+)
        (?: \.(?P<decimals>[0-9]+) | (?P<ordinal>st|nd|rd|th)\b | (?<=0)(?P<decade>'?s)\b )?
    )
    (?: \ (?P<scale>thousand|[mb]illion|trillion)\b )?
    (?: \ ?(?P<percent>%) | [.,:/](?=[0-9]) )?
    """,
    regex.VERBOSE,
)
_DIGIT_PATTERN = regex.compile("[0-9]")

# The singular and plural of the unit, and those of its hundredth.
_CURRENCY_NAMES = {
    "$": [("dollar", "dollars"), ("cent", "cents")],
    "€": [("euro", "euros"), ("cent", "cents")],
    "£": [("pound", "pounds"), ("penny", "pence")],
    "₹": [("rupee", "rupees"), ("paisa", "paise")],
    "¥": [("yen", "yen")],
    "₩": [("won", "won")],
    "¢": [("cent", "cents")],
}
_SCALE_NAMES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_OPERATOR_NAMES = {"×": "times", "÷": "divided by", "/": "divided by", "=": "equals", "−": "minus"}
_SIGN_NAMES = {"-": "minus", "+": "plus", "±": "plus or minus"}
_UNIT_NAMES = {
    "°c": "degrees celsius",
    "°f": "degrees fahrenheit",
    "°": "degrees",
    "‰": "per mille",
}
_DENOMINATOR_NAMES = {2: ("half", "halves"), 4: ("quarter", "quarters")}

_CURRENCY = f"[{''.join(_CURRENCY_NAMES)}]"
_AMOUNT = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)"
_LAKH_PATTERN = regex.compile(r"(?<![0-9,])[0-9]{1,2}(?:,[0-9]{2}){1,3},[0-9]{3}(?![0-9])")
# 1.234,56 has periods as thousands separators.
_PERIOD_GROUPING_PATTERN = regex.compile(
    r"(?<![0-9.,])([1-9][0-9]{0,2}(?:\.[0-9]{3})+),([0-9]{1,2})(?![.,]?[0-9])"
)
_DECIMAL_COMMA_PATTERN = regex.compile(
    rf"(?<={_CURRENCY} ?[0-9]+),(?=[0-9]{{1,2}}(?![.,]?[0-9]))"
    rf"|(?<=(?<![0-9.,])[0-9]+),(?=[0-9]{{1,2}} ?{_CURRENCY}(?![0-9]))"
)
# 7-30 am is a time of day. 7-11 am is a range, because 11 is also an hour.
_MINUTE_HYPHEN_PATTERN = regex.compile(
    r"(?<=(?<![0-9.,:])(?:[1-9]|1[0-2]))-(?=(?:[02-5][0-9]|1[3-9]) ?[ap] ?m\b)"
)
_TIME_RANGE_PATTERN = regex.compile(
    r"(?<=[0-9](?::[0-9]{2}| ?[ap] ?m))(?:- ?| - )(?=[0-9])"
    r"|(?<=\bfrom [0-9]{1,2}) ?- ?(?=[0-9]{1,2}(?![0-9/-]))"
    r"|(?<=[0-9](?: ?[ap] ?m)?) - ?(?=[0-9]{1,2}(?::[0-9]{2}| ?[ap] ?m\b))"
)
_EXPONENT_PATTERN = regex.compile(
    rf"\^(?P<power>[-+]?{_AMOUNT})|(?<=\b[0-9]+)e(?P<magnitude>[-+]?[0-9]{{1,3}})\b"
)
# Dates do not match: another denominator without a unit (9/11), or a preposition (on 3/4).
_FRACTION_PATTERN = regex.compile(
    r"""
    (?<![0-9][.,:/]? | \b(?:on|until|due)\ ) (?: (?P<whole>[1-9][0-9]{0,2}) [ -] )?
    (?P<numerator>[1-9][0-9]?) /
    (?P<denominator> [2-9] | 10{1,3} | 16 | 32 | 64
      | [1-9][0-9] (?= (?:th)? \ (?: of\ (?:an?|the(?!\ year)) | inch(?:es)? | tsp | tbsp | oz
          | (?:cup|teaspoon|tablespoon|ounce|pound|gallon|liter|litre|mile|second)s? ) \b )
    )
    (?: (?:rd|th)s?\b )? (?![.,:/]?[0-9])
    """,
    regex.VERBOSE,
)
_FRACTION_RANGE_PATTERN = regex.compile(r"(?<=[0-9]/[0-9]+)-(?=[0-9])")
_HYPHENATED_PATTERN = regex.compile(
    r"(?<![0-9.,:])(?P<part>[0-9.,:]*[0-9](?:[%°\p{Sc}]|[ap]m|st|nd|rd|th)?)"
    r"(?:-(?P<part>-?\p{Sc}?[0-9.,:]*[0-9]))+"
)
_TELEPHONE_HYPHEN_PATTERN = regex.compile(
    r"""
    (?<= \b (?: (?:call|dial|text|ring|fax) (?: (?:\ [a-z']+){1,2} \ (?:at|on) )?
              | number (?:\ is)? )
         \ (?:[0-9]{3}\ )? [0-9]{3} )
    - (?= [0-9]{4} (?![0-9]) )
    """,
    regex.VERBOSE,
)
# A telephone number, a ZIP+4 code, or a part with a leading zero. 750-1500 is a range.
_IDENTIFIER_PATTERN = regex.compile(
    r"^(?:[0-9]{3}|[0-9]{5})-[0-9]{4}(?<!(?:0|01|25|75|99)-[0-9]{2}00)$|(?:^|-)0[0-9]+(?:-|$)"
)
_SPACED_HYPHEN_PATTERN = regex.compile(rf"(?<=({_AMOUNT})) - (?=\p{{Sc}}?({_AMOUNT})?)")
_MONEY_PATTERN = regex.compile(
    rf"""
      (?P<currency>{_CURRENCY}) \ ? (?P<amount>{_AMOUNT})
      (?: \ (?P<scale>thousand|[mb]illion|trillion)\b | (?P<scale>k|m|bn?)\b | ,(?=[0-9]) )?
    | (?<![0-9][.,:]?) (?P<amount>{_AMOUNT}) \ ? (?P<currency>{_CURRENCY}) (?!\ ?-?\.?[0-9])
    """,
    regex.VERBOSE,
)
_OPERATOR_PATTERN = regex.compile(r"(?<=[0-9] ?)(?:[×÷=−]|(?<= )/)(?= ?-?\.?[0-9])")
_CURRENCY_SIGN_PATTERN = regex.compile(rf"({_CURRENCY})-(?=\.?[0-9])")
_SIGN_PATTERN = regex.compile(r"[-+±](?=\p{Sc}?\.?[0-9])|(?<=[0-9] )\+(?= [0-9])")
_UNIT_PATTERN = regex.compile(r"(?<=[0-9] ?)(?:°(?:[cf]\b)?|‰)")
_LEADING_POINT_PATTERN = regex.compile(r"(?<![0-9])\.([0-9]+)")


def spell_numbers(text: str, version: Normalization = LATEST_NORMALIZATION) -> str:
    """Replace each number in `text` with English words. `text` must be normalized."""
    if not _DIGIT_PATTERN.search(text):
        return text
    if version != FORMAT_1_NORMALIZATION:
        text = _spell_notation(text)
    return " ".join(_NUMBER_PATTERN.sub(_spell_match, text).split())


def _spell_notation(text: str) -> str:
    """Spell the notation that `_NUMBER_PATTERN` lacks. Each rule can leave digits to later ones."""
    text = _LAKH_PATTERN.sub(lambda match: f"{int(match[0].replace(',', '')):,}", text)
    text = _PERIOD_GROUPING_PATTERN.sub(lambda m: f"{m[1].replace('.', '')}.{m[2]}", text)
    text = _DECIMAL_COMMA_PATTERN.sub(".", text)
    text = _TELEPHONE_HYPHEN_PATTERN.sub(" ", text)
    text = _MINUTE_HYPHEN_PATTERN.sub(":", text)
    text = _TIME_RANGE_PATTERN.sub(" to ", text)
    text = _OPERATOR_PATTERN.sub(lambda match: f" {_OPERATOR_NAMES[match[0]]} ", text)
    text = _EXPONENT_PATTERN.sub(_spell_exponent, text)
    text = _SPACED_HYPHEN_PATTERN.sub(_spell_spaced_hyphen, text)
    text = _FRACTION_RANGE_PATTERN.sub(" to ", text)
    text = _FRACTION_PATTERN.sub(_spell_fraction, text)
    text = _HYPHENATED_PATTERN.sub(_spell_hyphens, text)
    text = _CURRENCY_SIGN_PATTERN.sub(r"-\1", text)
    text = _SIGN_PATTERN.sub(lambda match: f" {_SIGN_NAMES[match[0]]} ", text)
    text = _MONEY_PATTERN.sub(_spell_money, text)
    text = _UNIT_PATTERN.sub(lambda match: f" {_UNIT_NAMES[match[0]]} ", text)
    return _LEADING_POINT_PATTERN.sub(lambda match: f" point {_spell_digits(match[1])} ", text)


def _spell_exponent(match: regex.Match) -> str:
    if match["magnitude"]:
        return f" times ten to the power of {match['magnitude']} "
    name = {"2": "squared", "3": "cubed"}.get(match["power"], f"to the power of {match['power']}")
    return f" {name} "


def _spell_spaced_hyphen(match: regex.Match) -> str:
    """`3 - 5` is a range, and `5 - 3` is a subtraction."""
    left, right = (float((amount or "0").replace(",", "")) for amount in match.groups())
    return " to " if left < right else " minus "


def _spell_fraction(match: regex.Match) -> str:
    numerator, denominator = int(match["numerator"]), int(match["denominator"])
    if numerator >= denominator:
        return str(match[0])
    ordinal = _to_words(denominator, "ordinal").removeprefix("one ")
    name = _DENOMINATOR_NAMES.get(denominator, (ordinal, f"{ordinal}s"))[numerator > 1]
    if not match["whole"]:
        return f"{numerator} {name} "
    article = "an" if name.startswith("e") else "a"
    return f"{match['whole']} and {numerator if numerator > 1 else article} {name} "


def _spell_hyphens(match: regex.Match) -> str:
    parts = match.captures("part")
    is_range = len(parts) == 2 and not _IDENTIFIER_PATTERN.search(match[0])
    return (" to " if is_range else " ").join(parts)


def _spell_money(match: regex.Match) -> str:
    unit_names, *subunit_names = _CURRENCY_NAMES[match["currency"]]
    integer, _, decimals = match["amount"].replace(",", "").partition(".")
    if len(decimals) != 2 or not subunit_names or match["scale"]:
        scale = _SCALE_NAMES.get(match["scale"], match["scale"] or "")
        fraction = f"point {_spell_digits(decimals)}" if decimals else ""
        is_plural = bool(integer != "1" or decimals or scale)
        return f" {_spell_cardinal(integer)} {fraction} {scale} {unit_names[is_plural]} "
    amounts = [(integer.lstrip("0"), unit_names), (decimals.lstrip("0"), subunit_names[0])]
    words = [f"{_spell_cardinal(count)} {names[count != '1']}" for count, names in amounts if count]
    return f" {' and '.join(words) or f'zero {unit_names[1]}'} "


def _spell_cardinal(digits: str) -> str:
    is_cardinal = 0 < len(digits) <= _MAX_CARDINAL_DIGITS
    return _to_words(int(digits)) if is_cardinal else _spell_digits(digits)


def _spell_match(match: regex.Match) -> str:
    if match["hour"]:
        minute = int(match["minute"])
        words = [_to_words(int(match["hour"]))]
        words += ["oh" * (minute < 10), _to_words(minute)] if minute else []
    else:
        words = [_spell_integer_part(match)]
        words += ["point", _spell_digits(match["decimals"])] if match["decimals"] else []
    suffixes = [match["scale"], _SYMBOL_TO_WORD.get(match["currency"] or match["percent"])]
    return f" {' '.join(filter(None, [match['minus'] and 'minus', *words, *suffixes]))} "


def _spell_integer_part(match: regex.Match) -> str:
    digits = match["integer"].replace(",", "")
    if len(digits) > _MAX_CARDINAL_DIGITS or (digits.startswith("0") and not match["ordinal"]):
        return _spell_digits(digits)
    is_year = match[0].rstrip("'s") == digits and 1100 <= int(digits) < 2000
    form = "ordinal" if match["ordinal"] else "year" if is_year else "cardinal"
    words = _to_words(int(digits), form)
    return regex.sub("y$", "ie", words) + "s" if match["decade"] else words


def _spell_digits(digits: str) -> str:
    return " ".join(_to_words(int(digit)) for digit in digits)


def _to_words(number: int, form: str = "cardinal") -> str:
    from num2words import num2words  # imported lazily: it imports a module for every language

    return num2words(number, to=form).replace("-", " ").replace(",", "")
