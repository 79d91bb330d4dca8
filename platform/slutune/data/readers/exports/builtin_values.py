"""Model-written sample values for the platforms' built-in entities, which exports do not list."""

import re

_BUILTIN_NAME_PATTERN = re.compile(r"(?:amazon\.|sys[.-]|snips/)(.+)")
_NUMBERS = ("2", "3", "5", "8", "12", "20", "45", "100")
_ENGLISH_VALUES = {
    ("number", "numberinteger", "cardinal"): (
        "two, three, five, eight, twelve, twenty, forty five, one hundred"
    ),
    ("ordinal",): "first, second, third, fifth, tenth",
    ("fourdigitnumber",): "one two three four, nine zero two one, five five eight seven",
    ("phonenumber",): "five five five zero one four two, five five five zero one nine eight",
    ("percentage",): "ten percent, twenty five percent, eighty percent",
    ("date",): "today, tomorrow, monday, next friday, this weekend, june fifth, the third of may",
    ("time",): "noon, six pm, seven thirty, nine am, ten o'clock, quarter past four",
    ("datetime",): "tomorrow, tonight, monday at noon, next friday, today at six pm",
    ("duration",): "ten minutes, half an hour, two hours, three days, one week",
    ("dayofweek",): "monday, tuesday, wednesday, thursday, friday, saturday, sunday",
    ("month",): "january, march, april, july, september, december",
    ("currency", "unitcurrency", "amountofmoney"): "five dollars, twenty euros, fifty pounds",
    ("temperature",): "eighteen degrees, seventy degrees, twenty one degrees celsius",
    ("color",): "red, blue, green, yellow, black, white",
    ("city", "geocity"): "london, chicago, paris, new york, tokyo, mumbai, sydney, cape town",
    ("uscity", "geocityus"): "chicago, new york, seattle, boston, san diego, denver",
    ("state", "usstate", "geostate", "geostateus"): "texas, ohio, california, new mexico, florida",
    ("country", "geocountry"): "france, india, canada, brazil, japan, south africa",
    ("firstname", "usfirstname", "givenname"): "anna, david, maria, james, priya, omar",
    ("lastname",): "smith, garcia, patel, chen, miller",
    ("person",): "anna smith, david chen, maria garcia, omar patel",
}
_ENGLISH_VALUES_BY_NAME = {
    name: tuple(values.split(", ")) for names, values in _ENGLISH_VALUES.items() for name in names
}


def get_builtin_values(entity: str, language: str | None) -> tuple[str, ...]:
    """Return the values of an entity such as `AMAZON.Date`, `sys.date` or `snips/datetime`.

    A `language` of None is taken as English. Other languages have only numbers, as digits.
    """
    if not (match := _BUILTIN_NAME_PATTERN.fullmatch(entity.lower())):
        return ()
    name = re.sub(r"[_-]", "", match[1])
    if language is None or language.lower().startswith("en"):
        return _ENGLISH_VALUES_BY_NAME.get(name, ())
    return _NUMBERS if name == "number" else ()
