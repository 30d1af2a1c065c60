"""Regular expressions for the ways in which JSON spells a character.

llguidance's own strings lack `\\/`, and under a pattern they lack `\\u00e9`. A model that has written the backslash
would then have to finish it as another character.

Where a schema allows only plain characters, such as letters and digits, no backslash may begin. A model that did not
expect those characters would take it as a way out, and write the rest of a key as `\\u0061\\u0062`.
"""

import json
from collections.abc import Collection
from functools import lru_cache
from itertools import accumulate

from forecheck.text.structured.patterns import Ranges, character_class, numerals, within, without

_NEVER_BARE: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_SHORT = {ord(json.loads(f'"\\{letter}"')): ord(letter) for letter in '"/\\bfnrt'}
# No JSON writer escapes these. Some escape the rest of printable ASCII, for the sake of HTML.
_PLAIN = without(((0x20, 0x7E),), [(code, code) for code in b"\"\\/<>&'=+`"])
_PLAIN_CHARACTERS = frozenset(chr(code) for low, high in _PLAIN for code in range(low, high + 1))


@lru_cache(1 << 12)
def any_spelling(characters: Ranges) -> str:
    return _spellings(characters, characters)


@lru_cache(1 << 12)
def loose_spelling(characters: Ranges) -> str:
    """Once a backslash may begin, each of the characters may be its end."""
    return any_spelling(characters) if without(characters, _PLAIN) else character_class(characters)


@lru_cache(1 << 12)
def usual_spelling(characters: Ranges) -> str:
    """A character that is dictated has an escape only if JSON needs one, so that it can be forced."""
    if len(characters) != 1 or characters[0][0] != characters[0][1]:
        return loose_spelling(characters)
    return _spellings(characters, without(characters, without(characters, _NEVER_BARE)))


def constants(texts: Collection[str]) -> dict[str, str | None]:
    """For each of some texts among which a model chooses, its loose spellings without quotes. None if it has one."""
    # By a hash of what precedes them, the places where a backslash may begin.
    places = {place for text in texts if not _PLAIN_CHARACTERS.issuperset(text) for place in _escapable(text)}

    def spelled(text: str) -> str | None:
        escapes = [place in places for place in _places(text)] if places else []
        if not any(escapes):
            return None
        return "".join(map(_character, text, escapes))

    return {text: spelled(text) for text in texts}


def every_spelling(text: str) -> str:
    return "".join(_character(each, True) for each in text)


def _places(text: str) -> list[int]:
    return list(accumulate(text, lambda before, each: hash((before, each)), initial=0))[:-1]


def _escapable(text: str) -> list[int]:
    return [place for place, each in zip(_places(text), text, strict=True) if each not in _PLAIN_CHARACTERS]


@lru_cache(1 << 12)
def _character(character: str, has_escapes: bool) -> str:
    return (any_spelling if has_escapes else character_class)(((ord(character), ord(character)),))


def _spellings(characters: Ranges, escaped: Ranges) -> str:
    ways = [character_class(bare)] if (bare := without(characters, _NEVER_BARE)) or not escaped else []
    if letters := [(letter, letter) for code, letter in _SHORT.items() if within(escaped, code, code)]:
        ways.append(r"\\" + character_class(tuple(letters)))
    if basic := within(escaped, 0, 0xFFFF):
        ways.append(r"\\u" + numerals(basic, 4, 16))
    for highs, lows in _surrogates(within(escaped, 0x10000, 0x10FFFF)):
        ways.append(rf"\\u{numerals(highs, 4, 16)}\\u{numerals(lows, 4, 16)}")
    return f"(?:{'|'.join(ways)})"


def _surrogates(characters: Ranges) -> list[tuple[Ranges, Ranges]]:
    """Sets of high surrogates, each with the low ones that may follow."""
    pairs = []
    for start, end in characters:
        (high, low), (last_high, last_low) = divmod(start - 0x10000, 0x400), divmod(end - 0x10000, 0x400)
        if high < last_high and low:
            pairs.append((high, high, low, 0x3FF))
            high, low = high + 1, 0
        if high < last_high and last_low < 0x3FF:
            pairs.append((last_high, last_high, 0, last_low))
            last_high, last_low = last_high - 1, 0x3FF
        pairs.append((high, last_high, low, last_low))
    lows: dict[Ranges, Ranges] = {}
    for high, last_high, low, last_low in sorted(pairs):
        highs = ((0xD800 + high, 0xD800 + last_high),)
        lows[highs] = (*lows.get(highs, ()), (0xDC00 + low, 0xDC00 + last_low))
    return list(lows.items())
