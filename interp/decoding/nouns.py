"""Find candidate object nouns in English text with grammatical rules.

No list of objects is used. The word lists contain only non-objects: function words, and words for
the image itself or for qualities. Any other word that ends a noun phrase is a candidate.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_DETERMINER_TEXT = """a an the this that these those some any each every another other several many
    few both all more most various numerous multiple one two three four five six seven eight nine
    ten its their his her 's"""
_PREDICATE_MARKER_TEXT = """is are was were be been being appear appears seem seems look looks can
    could may might will would should do does not it they he she which who very quite"""
_CONNECTIVE_TEXT = """of in on at to for with without by from as into onto over under above below
    behind beside between near next along alongside around across through throughout against among
    within up down out off about towards toward atop beneath underneath inside outside during like
    such and or but while whose where when what how than if so because although though there here
    also no has have had them him itself others including either neither further well just still too
    together apart away ahead forward backward upright upwards outdoors indoors whom visible present
    made given taken again somewhat provide provides create creates contribute contributes read
    reads add adds written laden bent seen shown suggest suggests indicate indicates include
    includes consists"""
_ABSTRACT_WORD_TEXT = """image photo photograph picture scene frame view background foreground
    backdrop left right top bottom center middle side front back corner edge end part portion
    section area space place distance level angle perspective focus subject object item thing
    element feature detail description analysis summary color colour shade hue tone shape size
    height length pattern texture design style material surface finish type kind sort variety mix
    range array number amount pair piece set group bit hint touch layer sense feel look moment time
    day atmosphere mood setting context use purpose function condition position motion action
    direction attention contrast effect aesthetic appeal comfort warmth way manner process
    expression layout event state weather lighting combination composition interaction location
    series collection form source large small big little tall short long high low thick thin flat
    round bright dark soft smooth white black gray grey red blue green yellow brown pink purple
    beige warm cold calm clear clean neat open simple plain modern sleek casual natural lush bold
    rich cozy urban prominent wide vibrant different easy suitable scheme duration beauty midst"""
_DETERMINERS, _PREDICATE_MARKERS, _CONNECTIVES, _ABSTRACT_WORDS = (
    frozenset(words.split())
    for words in (_DETERMINER_TEXT, _PREDICATE_MARKER_TEXT, _CONNECTIVE_TEXT, _ABSTRACT_WORD_TEXT)
)
_WORD_PATTERN = re.compile(r"['\u2019]s\b|[^\W\d_]+(?:-[^\W\d_]+)*|\S")
_QUOTATION_PATTERN = re.compile(r'(?<!\S)["\u201c][^"\u201d]*')
_VERB_PATTERN = re.compile(r".*[aeiouy].*(ing|ed)")
_QUALITY_PATTERN = re.compile(
    r".{3,}(ly|ous|ful|less|ible|ical|ity|ness|ance|ence|ure|ment|ish|ular)s?"
)
_POSSESSIVE = frozenset(["its", "their", "his", "her", "'s"])
_HEDGES = frozenset(["possibly", "perhaps", "maybe", "probably", "likely", "like", "be", "or"])
_NEGATION = frozenset(["no", "not", "without", "neither", "nor", "t"])


class Noun(NamedTuple):
    word: str
    """In lower case."""
    start: int
    qualifier: "Noun | None" = None
    """The preceding word, if the two may form a compound noun, as in "garden shed"."""
    negated: bool = False
    hedged: bool = False


def find_nouns(sentence: str) -> Iterator[Noun]:
    """Yield the candidate nouns of one sentence.

    Possessed nouns and materials are excluded, because the model too often answers "no" when asked
    about them in isolation. Quoted text is excluded, because it transcribes writing in the image.
    """
    sentence = _QUOTATION_PATTERN.sub(lambda match: '"'.ljust(len(match[0])), sentence)
    matches = list(_WORD_PATTERN.finditer(sentence))
    words = ["", "", *(match[0].lower().replace("\u2019", "'") for match in matches), "", ""]
    in_phrase, negated = True, False
    for index, match in enumerate(matches, 2):
        previous_word, word, next_word = words[index - 1 : index + 2]
        negated = negated or word in _NEGATION
        if not _is_content_word(word):
            in_phrase = previous_word != "made" and word not in _POSSESSIVE
            in_phrase &= word not in _PREDICATE_MARKERS or "there" in words[index - 2 : index]
            continue
        ends_phrase = not _is_content_word(next_word) or _is_verb(next_word, word, words[index + 2])
        if (
            in_phrase
            and ends_phrase
            and _may_be_object(word)
            and not _is_verb(word, previous_word, next_word)
        ):
            is_compound = _is_content_word(previous_word) and _may_be_object(previous_word)
            is_compound = is_compound and not _is_verb(previous_word, words[index - 2], word)
            qualifier = Noun(previous_word, matches[index - 3].start()) if is_compound else None
            hedged = not _HEDGES.isdisjoint(words[max(0, index - 4) : index])
            yield Noun(word, match.start(), qualifier, negated, hedged)
        in_phrase = in_phrase or bool(_VERB_PATTERN.fullmatch(word))


def _is_content_word(word: str) -> bool:
    return word[:1].isalpha() and not any(
        word in word_set for word_set in (_DETERMINERS, _PREDICATE_MARKERS, _CONNECTIVES)
    )


def _is_verb(word: str, previous_word: str, next_word: str) -> bool:
    if _VERB_PATTERN.fullmatch(word):
        return previous_word not in _DETERMINERS
    takes_object = next_word in _DETERMINERS - {
        "'s",
        "that",
    } and previous_word not in _DETERMINERS - {"that"}
    return takes_object or previous_word == "to"


def _may_be_object(word: str) -> bool:
    is_abstract = word in _ABSTRACT_WORDS or word.removesuffix("s") in _ABSTRACT_WORDS
    return len(word) > 1 and not is_abstract and not _QUALITY_PATTERN.fullmatch(word)
