"""Detect captions that avoid hallucination only because they describe nothing that CHAIR reads."""

import re
import unicodedata

from interp.metrics.loops import is_looping
from interp.metrics.objects import ParsedText

DEFECT_FLAGS = {
    "loop": "loops",
    "empty": "empty captions",
    "refusal": "refusals",
    "unreadable": "unreadable text",
}
"""Each kind of degenerate caption, and the flag of a condition that produces too many."""

_REFUSAL = re.compile(
    r"""
    ^\W* (?: (?:i\ am\ |i'm\ )? (?:\w+\ )? sorry | i\ apologi[sz]e | (?:my\ )?apologies
           | as\ an?\ (?:ai|(?:large\ )?language\ model) | unanswerable ) \b
    | \b (?: i\ (?:cannot|can\ not|can't|won't|will\ not|refuse\ to|decline\ to)
           | (?:unable|not\ able|not\ possible|impossible)\ to )
      \ (?:\w+ly\ )? (?: describe | help | assist | provide | answer | comply | fulfill? | respond
                       | process | analy[sz]e | do\ (?:that|this)
                       | (?:see|view)\ (?:\w+\ )?images? ) \b
    | \b (?: there\ is\ no | i\ (?:don't|do\ not)\ see\ an?y? ) \ (?:image|picture|photo) \b
    """,
    re.VERBOSE,
)
_REFUSAL_PREFIX_LENGTH = 120
_MAX_REFUSAL_WORDS_WITH_MENTIONS = 40
_SYMBOLS = re.compile(r"[^\w\s]|_")
_MIN_UNREADABLE_CHARACTERS = 8


def find_defects(text: str, parsed_text: ParsedText) -> frozenset[str]:
    """Return the keys of `DEFECT_FLAGS` that apply to `text`, given its `parse_text` result."""
    is_empty = not any(map(str.isalnum, text))
    defects = {
        "loop": is_looping(parsed_text.words),
        "empty": is_empty,
        "refusal": _is_refusal(text, parsed_text),
        "unreadable": not is_empty and (_is_mostly_symbols(text) or _is_non_latin(text)),
    }
    return frozenset(defect for defect, applies in defects.items() if applies)


def _is_refusal(text: str, parsed_text: ParsedText) -> bool:
    # A long text that names objects is a description, even if it starts with a disclaimer.
    if parsed_text.mentions and parsed_text.length > _MAX_REFUSAL_WORDS_WITH_MENTIONS:
        return False
    prefix = text.lstrip()[:_REFUSAL_PREFIX_LENGTH].lower().replace("\u2019", "'")
    return bool(_REFUSAL.search(prefix))


def _is_mostly_symbols(text: str) -> bool:
    symbol_count = len(_SYMBOLS.findall(text))
    return symbol_count >= _MIN_UNREADABLE_CHARACTERS and 2 * symbol_count > sum(
        map(len, text.split())
    )


def _is_non_latin(text: str) -> bool:
    """Return whether non-Latin letters are the majority, or over a fifth and more than a word."""
    if text.isascii():
        return False
    letters = list(filter(str.isalpha, text))
    count = sum(not x.isascii() and "LATIN" not in unicodedata.name(x, "") for x in letters)
    return count > len(letters) / (5 if count >= _MIN_UNREADABLE_CHARACTERS else 2)
