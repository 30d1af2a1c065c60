"""Widens a call format, as its template writes it, to the other ways in which models spell the same calls."""

import re
from functools import lru_cache
from itertools import pairwise
from os.path import commonprefix

from forecheck.text.structured.markup import (
    GAP,
    LLAMA,
    PADDING,
    TAG,
    TOKEN_MARK,
    WHITESPACE,
    CallFormat,
    MemberFormat,
    fixed_prefix,
    optional,
)

_PUNCTUATION = "{}[](),:;"
# A tag may begin or end outside the text at hand, as `<invoke name="` and `">` do.
_TAG_PART = rf"{TOKEN_MARK}?(?:{TAG.pattern}|<[^<>]*>?)|^[^<>]*>"
_WORD = re.compile(rf"({_TAG_PART})|([{re.escape(_PUNCTUATION)}])|([{WHITESPACE}{GAP}]+)|(.)", re.DOTALL)
_BACK_TO_BACK = re.compile(r'\s*\}?\s*(\{\s*".*)', re.DOTALL)  # a joiner with nothing between two calls' objects


@lru_cache(64)
def loose_format(form: CallFormat) -> CallFormat:
    """The format with free whitespace between its parts, and wrapping tags optional between and after calls."""
    members, notation = form.members, form.notation._replace(is_loose=True)
    # Python allows a comma after the last argument.
    before_end = PADDING + optional("," + PADDING) * bool(members and notation.has_python_strings and not members.text)
    last, following = (before_end + padded(text) for text in (form.suffix, form.joiner or ""))
    following += PADDING * (form.joiner or "").endswith(" ")
    prefixes = tuple(map(_loose_prefix, form.prefixes))
    if not members and (found := _BACK_TO_BACK.fullmatch(form.joiner or "")):
        prefixes, following, last = _with_separators(form, prefixes, call_start=found[1])
    if tags := wrapping_tags(form):
        for part in [tags[0] + PADDING, *(PADDING + closing for closing in tags[1:])]:
            last, following = (text.replace(part, optional(part)) for text in (last, following))
    # A model that ends its line after a call must not be made to write another call.
    last = (last if form.suffix else "") + PADDING * bool(form.joiner)
    return CallFormat(
        prefixes=prefixes,
        name_suffixes=tuple(PADDING * each.startswith(" <") + padded(each) + PADDING for each in form.name_suffixes),
        joiner=form.joiner and following,
        suffix=last,
        notation=notation,
        members=members and _loose_members(members),
    )


def opening_tag(first: str) -> str:
    """The start of a call's prefix that tells a call from text, which is usually its first tag."""
    found = re.match(f"{TOKEN_MARK}?(?:{TAG.pattern})", first)
    return found[0] if found else fixed_prefix(first)


def wrapping_tags(form: CallFormat) -> tuple[str, ...]:
    """The tags that only wrap a call's own, as `<tool_call>` and `</tool_call>` wrap `<function=f>...</function>`."""
    tag = opening_tag(form.prefixes[0])
    inner, closings = form.prefixes[0].removeprefix(tag).lstrip(), TAG.findall(form.suffix)
    is_wrapped = inner.startswith("<") and fixed_prefix(inner) == inner and fixed_prefix(form.name_suffixes[0]).strip()
    return (tag, *closings[1:][-1:]) if is_wrapped and form != LLAMA else ()


def with_lookahead(form: CallFormat) -> CallFormat:
    """Recuts a loose format so that each argument ends with the first character of the markup after it.

    llguidance has no lookahead, and only that character tells a closing tag from the same tag inside a string.
    """
    if not (members := form.members) or not members.text:
        return form
    frames = [members.separator + members.key_start, form.suffix, form.joiner or form.suffix]
    if not (lead := commonprefix([frame.lstrip(PADDING) for frame in frames])[:1]) or members.separator:  # noqa: RUF071
        return form

    def cut(frame: str) -> str:
        return frame.lstrip(PADDING).removeprefix(lead)

    closing = members.closing + PADDING + lead
    return form._replace(
        name_suffixes=tuple(middle + lead for middle in form.name_suffixes),
        joiner=form.joiner and cut(form.joiner),
        suffix=cut(form.suffix),
        members=members._replace(key_start=cut(members.key_start), closing=closing, lookahead=lead),
    )


def _loose_prefix(first: str) -> str:
    tag = opening_tag(first)
    rest = padded(first.removeprefix(tag))
    return tag + (rest and PADDING + rest)


def _with_separators(form: CallFormat, prefixes: tuple[str, ...], call_start: str) -> tuple[tuple[str, ...], str, str]:
    """The loose prefixes, joiner and suffix for a template that writes one call's JSON straight after another's.

    Ollama's templates do, since its parser skips whatever stands between calls. The models still write what they
    learnt, which is a list with commas, or a pair of tags around each call.
    """
    tag, ending = opening_tag(form.prefixes[0]), form.suffix.strip().removeprefix("}").strip()
    closing_brace = PADDING + ("}" if "}" in form.suffix else optional("}"))  # Phi-4-mini's template forgets it.
    joiner = closing_brace + PADDING + optional("," + PADDING)
    suffix = closing_brace + (ending and PADDING + padded(ending))
    if TAG.fullmatch(ending.removeprefix(TOKEN_MARK)):
        joiner += optional(ending + PADDING + tag + PADDING)
    elif not ending:
        prefixes = tuple(each.replace(tag + PADDING, tag + PADDING + optional("[" + PADDING), 1) for each in prefixes)
        suffix += optional(PADDING + "]")
    return prefixes, joiner + padded(call_start), suffix


def _loose_members(members: MemberFormat) -> MemberFormat:
    def opening(text: str) -> str:
        """Whitespace after an unquoted string's opening is its text, except for the template's own line break."""
        return padded(text) + (optional("\n") * text.endswith("\n") if members.text else PADDING)

    return members._replace(
        key_start=members.key_start and PADDING + padded(members.key_start),
        openings=tuple(map(opening, members.openings)),
        closing=members.closing and PADDING + padded(members.closing),
        separator=members.separator.strip() and PADDING + members.separator.strip() + PADDING,
        text=members.text and (opening(members.text[0]), members.text[1]),
    )


def padded(frame: str) -> str:
    """Inserts `PADDING` inside a frame wherever a tag or punctuation meets whitespace, a quote or more markup."""
    words = [(found[0], found.lastindex) for found in _WORD.finditer(frame)]
    markup = [kind in (1, 2) for _, kind in words]
    result = ""
    for position, ((word, kind), (following, _)) in enumerate(pairwise([*words, ("", None)])):
        if kind == 3:
            result += PADDING if any(markup[max(position - 1, 0) : position + 2]) else word
            continue
        is_next_markup = following and markup[position + 1]
        is_joint = (markup[position] and (is_next_markup or following == '"')) or (word == '"' and is_next_markup)
        result += word + PADDING * bool(is_joint)
    return result.strip(PADDING)
