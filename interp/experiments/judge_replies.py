"""Parse the scores in a judge's reply. An ambiguous reply gives no scores."""

import re

CRITERIA = ("accuracy", "detailedness")
ScorePair = tuple[float, float]

_NUMBER = r"(-?\d+(?:\.\d+)?)"
_LABEL = r"(?:assistant|answer|response|model)\s*([12])\b"
_MARKUP = re.compile(r"""[*_#`"\[\]]""")
_SCALE = re.compile(r"/\s*10\b|out of 10\b|\(\s*1\s*(?:-|\u2013|to)\s*10\s*\)")
_LIST_MARKER = re.compile(r"^[ \t]*(?:\d+[.)]|-)[ \t]+(?=\S)", re.M)
_HEADING = re.compile(r"(accuracy|detailedness)(?: scores?)?[ \t()]*(?::|$)", re.M)
_UNLABELLED_PAIR = re.compile(
    rf"[^\d-]*{_NUMBER}[ \t()]*(?:[,;|\s]|and|vs\.?)[\s(]*(?:and )?{_NUMBER}(?![ \t,.]*\d)"
)
_LABEL_THEN_SCORE = re.compile(
    rf"{_LABEL}(?:'s)?(?: scores?)?[ \t]*(?:[:=(\u2013\u2014]|- )\s*(?:score:?\s*)?{_NUMBER}"
)
_SCORE_THEN_LABEL = re.compile(rf"{_NUMBER}[ \t()]*(?:\(|for ){_LABEL}")


def parse_scores(reply: str) -> list[ScorePair] | None:
    """Extract the scores of Assistants 1 and 2 for each of `CRITERIA`.

    Args:
        reply: The judge's text. Markdown, list markers and the scale ("/10") are ignored.

    Returns:
        A pair per criterion. None if a criterion has no pair in 1 to 10, or has conflicting pairs.
    """
    text = _LIST_MARKER.sub("", _SCALE.sub("", _MARKUP.sub("", reply.lower())))
    _, *segments = _HEADING.split(text.replace("\r", ""))
    pairs: dict[str, set[ScorePair]] = {criterion: set() for criterion in CRITERIA}
    for criterion, section in zip(segments[::2], segments[1::2], strict=True):
        if pair := _parse_section(section):
            pairs[criterion].add(pair)
    if any(len(candidates) != 1 for candidates in pairs.values()):
        return None
    scores = [candidates.pop() for candidates in pairs.values()]
    return scores if all(1 <= score <= 10 for pair in scores for score in pair) else None


def _parse_section(section: str) -> ScorePair | None:
    """Read two adjacent numbers by position, unless the scores are labelled by assistant."""
    before_reason = section.partition("reason")[0]
    if not re.search(_LABEL, before_reason.strip().partition("\n")[0]):
        match = _UNLABELLED_PAIR.match(before_reason)
        if match and not re.search(_LABEL, before_reason[: match.end()]):
            return float(match[1]), float(match[2])
    # The whole section is the last resort, for a reply that gives a reason after each score.
    for labelled_scores in (
        _LABEL_THEN_SCORE.findall(before_reason),
        [(label, score) for score, label in _SCORE_THEN_LABEL.findall(before_reason)],
        _LABEL_THEN_SCORE.findall(section) if re.search(_LABEL, before_reason) else [],
    ):
        if sorted(label for label, _ in labelled_scores) == ["1", "2"]:
            scores = dict(labelled_scores)
            return float(scores["1"]), float(scores["2"])
    return None
