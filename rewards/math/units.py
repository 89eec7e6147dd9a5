"""Gives a unit one spelling, so that `cm` equals `centimetres`. Units are never converted."""

import re

# Each entry is a unit's symbols, then its names without their plural s.
_UNITS = [
    ("mm", "millimeter"), ("cm", "centimeter"), ("m", "meter"), ("km", "kilometer"), ("nm", "nanometer"),
    ("in", "inch inche"), ("ft", "foot feet"), ("yd", "yard"), ("mi", "mile"), ("", "acre"), ("", "hectare"),
    ("mg", "milligram"), ("g", "gram"), ("kg", "kilogram"), ("oz", "ounce"), ("lb lbs £", "pound"), ("", "ton tonne"),
    ("ms", "millisecond"), ("s sec secs", "second"), ("min mins", "minute"), ("h hr hrs", "hour"), ("", "day"),
    ("", "week"), ("", "month"), ("yr yrs", "year"),
    ("mL ml", "milliliter"), ("L l", "liter"), ("gal", "gallon"), ("", "quart"), ("", "pint"), ("", "cup"),
    ("$ USD", "dollar"), ("¢", "cent"), ("€ EUR", "euro"), ("¥", "yen yuan"), ("₹", "rupee"),
    ("° deg", "degree"), ("rad", "radian"), ("C", "celsius"), ("F", "fahrenheit"), ("K", "kelvin"),
    ("N", "newton"), ("kN", "kilonewton"), ("J", "joule"), ("kJ", "kilojoule"), ("W", "watt"), ("kW", "kilowatt"),
    ("V", "volt"), ("mV", "millivolt"), ("kV", "kilovolt"), ("A", "ampere amp"), ("mA", "milliampere"),
    ("Hz", "hertz"), ("kHz", "kilohertz"), ("MHz", "megahertz"), ("Pa", "pascal"), ("kPa", "kilopascal"),
    ("eV", "electronvolt"), ("keV", "kiloelectronvolt"), ("MeV", "megaelectronvolt"), ("mol", "mole"),
    ("cal", "calorie"), ("kcal", "kilocalorie"), ("KB kB", "kilobyte"), ("MB", "megabyte"), ("GB", "gigabyte"),
]  # fmt: skip
_NAME = {each: names.split()[0] for symbols, names in _UNITS for each in (*symbols.split(), *names.split())}
_SHORTHANDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "cc": "cm^3", "²": "^2", "³": "^3", "per": "/"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3, "squared": 2, "cubed": 3}
_CURRENCIES = ("dollar", "cent", "euro", "yen", "rupee")

SYMBOLS = [each for symbols, _ in _UNITS for each in symbols.split() if each.isalpha()] + ["mph", "kph"]


def canonical_unit(text: str) -> str:
    """Spells the known units in a text with their powers, as `meter1 second-2`. Other words are left out."""
    text = re.sub(r"[a-z]+|[²³]", lambda word: _SHORTHANDS.get(word[0], word[0]), text)
    powers: dict[str, int] = {}
    sign, power, last = 1, 1, None
    for exponent, word in re.findall(r"\^\{?(-?\d)|([A-Za-z]+|[/$¢€£¥₹°])", re.sub(r"\\[a-z]+| in (?=\w)", " ", text)):
        name = _NAME.get(word) or (len(word) > 2 and _NAME.get(re.sub("re$", "er", word.lower().removesuffix("s"))))
        if name := name or _NAME.get(word.lower()) if len(word) > 1 else name:
            powers[name], power, last = sign * power, 1, name
        elif word == "/":
            sign = -1
        elif exponent or word in ("squared", "cubed"):
            if last:
                powers[last] *= int(exponent or _POWERS[word])
        else:
            power = _POWERS.get(word, power)
    if currency := next((name for name in powers if name in _CURRENCIES), None):
        return currency  # a rate is often written as a plain price
    if len(powers) > 1:
        powers.pop("degree", None)  # of Celsius or Fahrenheit
    return " ".join(f"{name}{power}" for name, power in sorted(powers.items()))


def units_agree(first: str, second: str) -> bool:
    """Whether two canonical units may be the same. A missing unit agrees with any, and a degree with either scale."""
    pair = {first, second}
    return "" in pair or len(pair) == 1 or ("degree1" in pair and bool(pair & {"celsius1", "fahrenheit1"}))
