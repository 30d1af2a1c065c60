"""Regular expressions for the ways in which JSON spells a character.

llguidance's own strings lack `\\/`, and under a pattern they lack `\\u00e9`. A model that has written the backslash
would then have to finish it as another character.

Where a schema allows only plain characters, such as letters and digits, no backslash may begin. A model that did not
expect those characters would take it as a way out, and write the rest of a key as `\\u0061\\u0062`.
"""

import json
from collections.abc import Collection
from functools import lru_cache

from forecheck.text.structured.patterns import Ranges, character_class, clip, numerals, subtract

_MUST_ESCAPE: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_SHORT_ESCAPES = {ord(json.loads(f'"\\{letter}"')): ord(letter) for letter in '"/\\bfnrt'}
# The characters that no JSON writer escapes. Some writers escape the rest of printable ASCII, for HTML's sake.
_PLAIN = subtract(((0x20, 0x7E),), [(code, code) for code in b"\"\\/<>&'=+`"])
_PLAIN_CHARACTERS = frozenset(chr(code) for low, high in _PLAIN for code in range(low, high + 1))


@lru_cache(1 << 12)
def any_spelling(characters: Ranges) -> str:
    return _spellings(characters, characters)


@lru_cache(1 << 12)
def loose_spelling(characters: Ranges) -> str:
    """A regex for one of the characters. If any of them may need an escape, all may be escaped."""
    return any_spelling(characters) if subtract(characters, _PLAIN) else character_class(characters)


@lru_cache(1 << 12)
def usual_spelling(characters: Ranges) -> str:
    """Like `loose_spelling`, but a lone character is escaped only if JSON requires it, so that it can be forced."""
    if len(characters) != 1 or characters[0][0] != characters[0][1]:
        return loose_spelling(characters)
    return _spellings(characters, subtract(characters, subtract(characters, _MUST_ESCAPE)))


def is_plain(text: str) -> bool:
    return _PLAIN_CHARACTERS.issuperset(text)


def enum_spellings(texts: Collection[str]) -> dict[str, str]:
    """Regexes, without quotes, for those of an enum's texts that may be written with an escape."""
    # The prefixes after which a backslash may come. Any text that goes on from there may go on with an escape.
    starts = {text[:at] for text in texts if not is_plain(text) for at, each in enumerate(text) if not is_plain(each)}
    lengths = sorted(set(map(len, starts)))
    positions = {text: {at for at in lengths if at < len(text) and text[:at] in starts} for text in texts if starts}
    return {
        text: "".join(_character(each, at in own) for at, each in enumerate(text))
        for text, own in positions.items()
        if own
    }


def every_spelling(text: str) -> str:
    return "".join(_character(each, True) for each in text)


@lru_cache(1 << 12)
def _character(character: str, has_escapes: bool) -> str:
    return (any_spelling if has_escapes else character_class)(((ord(character), ord(character)),))


def _spellings(characters: Ranges, escaped: Ranges) -> str:
    ways = [character_class(bare)] if (bare := subtract(characters, _MUST_ESCAPE)) or not escaped else []
    if letters := [(letter, letter) for code, letter in _SHORT_ESCAPES.items() if clip(escaped, code, code)]:
        ways.append(r"\\" + character_class(tuple(letters)))
    if basic := clip(escaped, 0, 0xFFFF):
        ways.append(r"\\u" + numerals(basic, 4, 16))
    for highs, lows in _surrogates(clip(escaped, 0x10000, 0x10FFFF)):
        ways.append(rf"\\u{numerals(highs, 4, 16)}\\u{numerals(lows, 4, 16)}")
    return f"(?:{'|'.join(ways)})"


def _surrogates(characters: Ranges) -> list[tuple[Ranges, Ranges]]:
    """Splits characters beyond U+FFFF into ranges of high surrogates, each with the low ones that may follow."""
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
