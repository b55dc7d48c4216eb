"""Functions that assign binary labels to tokens, for `collect_mentions(label=...)`."""

from collections.abc import Callable, Sequence

from interp.engine.requests import Generation

Label = Callable[[Generation, list[str]], Sequence[bool | None]]
"""Maps a generation and its token texts to one label per token. None excludes the token."""


def after_break(generation: Generation, pieces: list[str]) -> list[bool | None]:
    """Label each token by whether it follows the caption's first line break.

    Args:
        generation: Unused. It is part of the signature of a label function.
        pieces: The text of each generated token.

    Returns:
        True after the break, False before it, and None for tokens that contain a newline. Leading
        whitespace does not count as a break.
    """
    start_index = next(
        (index for index, token_text in enumerate(pieces) if token_text.strip()), len(pieces)
    )
    break_index = next(
        (index for index in range(start_index, len(pieces)) if "\n" in pieces[index]), len(pieces)
    )
    return [
        None if "\n" in token_text else index > break_index
        for index, token_text in enumerate(pieces)
    ]
