"""Definitions of the scores that describe any generated text, and need no ground truth."""

from interp.metrics.base import Score, define_percentage

TEXT_SCORES = {
    "changed_rate": define_percentage(
        "Changed texts", "Texts that differ from the baseline's.", None
    ),
    "length": Score(
        "Length", "The mean number of words and punctuation marks.", None, unit="words"
    ),
    "words": Score("Words", "The mean number of whitespace-separated words.", None, unit="words"),
    "degenerate_rate": define_percentage(
        "Degenerate texts", "Texts that loop, are empty, refuse or are unreadable.", False
    ),
    "loop_rate": define_percentage("Loops", "Texts with a repetition loop.", False),
    "empty_rate": define_percentage("Empty texts", "Texts with no letter or digit.", False),
    "refusal_rate": define_percentage("Refusals", "Texts that open with a refusal.", False),
    "unreadable_rate": define_percentage(
        "Unreadable texts", "Texts that are mostly symbols or in an unexpected script.", False
    ),
}
