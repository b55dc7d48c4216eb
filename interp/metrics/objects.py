"""Find the objects in a text by CHAIR's rules (Rohrbach et al., arXiv 1809.02156).

The text is split into words, each is singularized, and listed bigrams such as "hot dog" are merged.
Each resulting item in the term list is a mention. Word sense and negation are ignored, as in the
published scorers. Unlike them, this module needs no part-of-speech tagger: a word is singularized
only if the result is a known term, so "bus" stays "bus" and "men" becomes "man".
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from itertools import accumulate

_TERM_FILE_LINES = (
    (files("interp.metrics") / "chair_terms.txt").read_text(encoding="utf-8").splitlines()
)
_SYNONYM_LISTS = [line.split(", ") for line in _TERM_FILE_LINES if not line.startswith("#")]
_CLASS_BY_TERM = {term: synonyms[0] for synonyms in _SYNONYM_LISTS for term in synonyms}
CLASSES = frozenset(_CLASS_BY_TERM.values())
COLOR_CLASS = "orange"
"""The class whose name is also a color. CHAIR counts both senses as a mention of the fruit."""

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# The published scorers never merge "dining table"; it matches through "table".
_TWO_WORD_TERMS = {term for term in _CLASS_BY_TERM if term.count(" ") == 1} - {"dining table"}
_TERM_BY_BIGRAM = {
    **{bigram: bigram for bigram in _TWO_WORD_TERMS | {"home plate", "train track"}},
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS.split()},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
    "wine glas": "wine glass",
}
_IRREGULAR_PLURALS = {
    "children": "child",
    "feet": "foot",
    "geese": "goose",
    "grandchildren": "grandchild",
    "mice": "mouse",
    "people": "person",
    "teeth": "tooth",
}
_PLURAL_SUFFIXES = (
    ("s", ""),
    *((f"{stem}es", stem) for stem in ("s", "x", "ch", "sh", "o")),
    ("ies", "y"),
    ("ves", "f"),
    ("ves", "fe"),
    ("men", "man"),
)
_WORD = re.compile(
    r"""(
        [^\W_]+ (?: [-/][^\W_]+ | [\u0300-\u036f]+[^\W_]* )*   # A word, with combining accents.
        | (?<=[^\W_]|[\u0300-\u036f]) ['\u2019][^\W\d_]+       # A clitic, as in "dog's".
        | ['\u2019] (?:s|t|d|m|re|ve|ll)\b                     # A detached clitic, as in "dog 's".
        | \S                                                   # A mark, such as an opening quote.
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Mention:
    """One occurrence of an object: `text[start:end]` refers to the class `category`."""

    category: str
    start: int
    end: int
    position: int
    """The number of preceding words and punctuation marks, after merging bigrams."""


@dataclass(frozen=True)
class ParsedText:
    """The words and object mentions of a text, by CHAIR's rules."""

    words: list[str]
    """Lower-case words and punctuation marks."""
    mentions: tuple[Mention, ...]
    length: int
    """The number of words and punctuation marks, after merging bigrams."""


class ObjectVocabulary:
    """The terms that denote object classes. The longest term at a position is the match.

    Args:
        class_by_term: The class of each term. A term is lower-case words, joined by spaces.
        term_by_phrase: The phrases of several words to merge, and the term that each stands for.
            By default, the terms of several words.
    """

    def __init__(
        self, class_by_term: Mapping[str, str], term_by_phrase: Mapping[str, str] | None = None
    ) -> None:
        self._class_by_term = class_by_term
        self._term_by_phrase = term_by_phrase or {x: x for x in class_by_term if " " in x}
        phrases = [phrase.split() for phrase in (*class_by_term, *self._term_by_phrase)]
        self._known_words = frozenset(word for phrase in phrases for word in phrase)
        self._phrase_lengths = range(max(map(len, phrases)), 1, -1)
        self._singularize_cached = lru_cache(maxsize=1 << 16)(self._singularize_word)

    def __reduce__(self) -> tuple[type, tuple[Mapping[str, str], ...]]:
        """Pickle the arguments, because the `lru_cache` wrapper cannot be pickled."""
        return type(self), (self._class_by_term, self._term_by_phrase)

    def parse_text(self, text: str) -> ParsedText:
        """Split `text` into words and find its mentions, in order and including duplicates."""
        segments = _WORD.split(text)  # Separators at even indices, and words at odd ones.
        end_offsets = list(accumulate(map(len, segments)))
        words = list(map(self._singularize_cached, segments[1::2]))
        terms = self._merge_phrases(words)
        mentions_toilet = any(term == "toilet" for term, _, _ in terms)
        mentions, merged_count = [], 0
        for term, first_index, last_index in terms:
            category = self._class_by_term.get(term)
            if category and not (mentions_toilet and (term, category) == ("seat", "chair")):
                span = end_offsets[2 * first_index], end_offsets[2 * last_index + 1]
                mentions.append(Mention(category, *span, position=first_index - merged_count))
            merged_count += last_index - first_index
        return ParsedText(words, tuple(mentions), len(words) - merged_count)

    def _merge_phrases(self, words: list[str]) -> list[tuple[str, int, int]]:
        """Return the known words and phrases, each with the indices of its first and last word."""
        terms = []
        last_index = -1
        for first_index in [index for index, word in enumerate(words) if word in self._known_words]:
            if first_index > last_index:
                term, last_index = words[first_index], first_index
                for length in self._phrase_lengths:
                    phrase = words[first_index : first_index + length]
                    if match := self._term_by_phrase.get(" ".join(phrase)):
                        term, last_index = match, first_index + len(phrase) - 1
                        break
                terms.append((term, first_index, last_index))
        return terms

    def _singularize_word(self, word: str) -> str:
        word = word.lower()
        candidates = (
            word.removesuffix(old) + new for old, new in _PLURAL_SUFFIXES if word.endswith(old)
        )
        forms = (word, _IRREGULAR_PLURALS.get(word, word), *candidates)
        return next((form for form in forms if form in self._known_words), word)


COCO_VOCABULARY = ObjectVocabulary(_CLASS_BY_TERM, _TERM_BY_BIGRAM)


def normalize_term(name: object) -> str:
    """Return a class name or a synonym as lower-case words, joined by single spaces."""
    return " ".join(_WORD.findall(str(name).lower().replace("_", " ")))


def find_mentions(text: str) -> tuple[Mention, ...]:
    """Find the COCO objects that a text mentions.

    Args:
        text: The text to search.

    Returns:
        The mentions in order, including duplicates. Each has its class as `category`, and its
        character span as `start` and `end`.
    """
    return COCO_VOCABULARY.parse_text(text).mentions


def normalize_classes(names: Iterable[object], location: str) -> frozenset[str]:
    """Return `names` as COCO class names, ignoring letter case, spacing and underscores.

    Raises:
        ValueError: A name is not one of COCO's classes. The message starts with `location`.
    """
    if isinstance(names, frozenset) and names <= CLASSES:
        return names
    classes = frozenset(map(normalize_term, names))
    if unknown_classes := sorted(classes - CLASSES):
        raise ValueError(
            f"{location}: {unknown_classes[0]!r} is not one of COCO's 80 classes, the only ones "
            "that CHAIR detects. Use COCO's names, such as 'tv' and 'dining table', or remove it."
        )
    return classes
