"""Position roles, and the decoded text of token ids."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Any

CAPTION_PROMPT = "Please describe this image in detail."


class Role(StrEnum):
    """The kind of token at a position. Strings such as "image" are accepted in place of a role."""

    SYSTEM = "system"
    """The BOS token, a system message, and template text before the question or within an image."""
    IMAGE = "image"
    """A position filled by the vision encoder."""
    PROMPT = "prompt"
    """A user's or assistant's message, and the template's text after the first of them."""
    GENERATED = "generated"
    """A generated token, fed back as input, or a token of a continuation."""

    @property
    def code(self) -> int:
        """The integer that encodes this role in tensors."""
        return ROLE_CODES[self]


ROLE_CODES = {role: code for code, role in enumerate(Role)}
NON_SYSTEM_ROLES = (Role.IMAGE, Role.PROMPT, Role.GENERATED)
"""The roles that exclude the BOS token, whose activation is a high-norm outlier."""


def normalize_roles(roles: str | Iterable[str]) -> tuple[Role, ...]:
    """Validate one role or several, and return them in the order of `Role`."""
    names = {roles} if isinstance(roles, str) else set(roles if isinstance(roles, Iterable) else ())
    if not names or names - set(Role):
        raise ValueError(f"roles must be one or more of {', '.join(Role)}; got {roles!r}.")
    return tuple(role for role in Role if role in names)


def get_position_shift(position: str) -> int:
    """Return the offset from a token back to its activation: 1 for "predict", 0 for "hold"."""
    if position not in ("predict", "hold"):
        raise ValueError(f"position must be 'predict' or 'hold', got {position!r}.")
    return int(position == "predict")


def get_common_prefix_length(sequences: Sequence[Sequence[object]]) -> int:
    """Return the number of leading items that all `sequences` share."""
    for count, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return count
    return min(map(len, sequences))


class Vocabulary:
    """Decodes token ids, and classifies them by their decoded text.

    Raw token strings are unreliable: a newline may be `<0x0A>` or `Ċ`, or be merged with adjacent
    punctuation.

    Args:
        tokenizer: A transformers tokenizer.
        eos_token_ids: The ids of the EOS tokens.
    """

    def __init__(self, tokenizer: Any, eos_token_ids: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.eos_token_ids = frozenset(eos_token_ids)

    def text(self, ids: Sequence[int]) -> str:
        """Decode a sequence.

        Args:
            ids: The token ids.

        Returns:
            The text, without special tokens or surrounding whitespace.
        """
        return self._decode(ids, skip_special_tokens=True).strip()

    def decode_incrementally(self, ids: Sequence[int]) -> list[str]:
        """Decode a sequence incrementally.

        Args:
            ids: The token ids.

        Returns:
            The text that each token adds. A character that spans several tokens belongs to the
            last.
        """
        token_texts = []
        prefix_offset = read_offset = 0
        for stop in range(1, len(ids) + 1):
            # Include the previous token as context, since tokenizers may drop a leading space.
            text = self._decode(ids[prefix_offset:stop])
            if text.endswith("\ufffd") and stop - read_offset < 4 and stop < len(ids):
                token_texts.append("")
                continue
            token_texts.append(text[len(self._decode(ids[prefix_offset:read_offset])) :])
            prefix_offset, read_offset = read_offset, stop
        return token_texts

    def decode_tokens(self, ids: Iterable[int]) -> list[str]:
        """Decode tokens independently of each other.

        Args:
            ids: The token ids.

        Returns:
            Each token's text within a sentence, including any leading space.
        """
        return [self._in_context_texts[id_] if id_ < len(self.texts) else "" for id_ in ids]

    def get_token_id(self, text: str) -> int:
        """Look up a token by its text.

        Args:
            text: The token's text within a sentence, such as " dog".

        Returns:
            The highest matching id, because byte fallback tokens have the lower ids.

        Raises:
            ValueError: `text` is not a single token.
        """
        if text in self._token_ids_by_text:
            return self._token_ids_by_text[text]
        token_texts = self.decode_tokens(self.tokenizer.encode(text, add_special_tokens=False))
        raise ValueError(f"{text!r} is not one token, but {token_texts}. Pass one of those.")

    @cached_property
    def _token_ids_by_text(self) -> dict[str, int]:
        return {text: token_id for token_id, text in enumerate(self._in_context_texts)}

    @cached_property
    def _in_context_texts(self) -> list[str]:
        # A tokenizer may drop a space at the start of a text, so each is decoded after a letter.
        letter_id = self.tokenizer.encode("a", add_special_tokens=False)[-1]
        pairs = [[letter_id, id_] for id_ in range(len(self.texts))]
        texts = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        return [text[len(self.texts[letter_id]) :] for text in texts]

    @cached_property
    def newline_ids(self) -> tuple[int, ...]:
        """The ids of tokens that contain a newline, except EOS tokens."""
        texts = enumerate(self.texts)
        return tuple(id_ for id_, text in texts if "\n" in text and id_ not in self.eos_token_ids)

    @cached_property
    def whitespace_ids(self) -> frozenset[int]:
        """Every token whose text is empty or only whitespace."""
        return frozenset(id_ for id_, text in enumerate(self.texts) if not text.strip())

    @cached_property
    def period_token_ids(self) -> frozenset[int]:
        """The ids of tokens that end in a period, ignoring trailing whitespace."""
        return frozenset(id_ for id_, text in enumerate(self.texts) if text.rstrip().endswith("."))

    @cached_property
    def yes_and_no_ids(self) -> tuple[list[int], list[int]]:
        """The ids of "yes" and the ids of "no", ignoring case and whitespace."""
        words = [text.strip().lower() for text in self.texts]
        yes_ids, no_ids = (
            [id_ for id_, token_word in enumerate(words) if token_word == word]
            for word in ("yes", "no")
        )
        return yes_ids, no_ids

    @cached_property
    def break_ids(self) -> tuple[int, ...]:
        """The token ids of a paragraph break between two sentences."""
        # The break follows a letter, since a tokenizer may merge it with a period.
        ids = self.tokenizer.encode("It ends\n\nThe next", add_special_tokens=False)
        newline_ids = tuple(id_ for id_ in ids if "\n" in self.texts[id_])
        if "".join(self.texts[id_] for id_ in newline_ids) != "\n\n":
            raise ValueError(
                "This tokenizer cannot encode a paragraph break between two words, so "
                "ParagraphBreak cannot insert one. Remove it for this model."
            )
        return newline_ids

    @cached_property
    def fused_period_ids(self) -> dict[int, int]:
        """Maps a period token's id to that of the same text plus a paragraph break, if any."""
        period_texts = dict(
            zip(self.period_token_ids, self.decode_tokens(self.period_token_ids), strict=True)
        )
        fused_ids = {text[:-2]: id_ for id_, text in period_texts.items() if text.endswith(".\n\n")}
        return {
            id_: fused_ids[text.rstrip()]
            for id_, text in period_texts.items()
            if text.rstrip() in fused_ids and "\n\n" not in text
        }

    @cached_property
    def texts(self) -> list[str]:
        """Each token decoded alone."""
        single_token_sequences = [[id_] for id_ in range(len(self.tokenizer))]
        return self.tokenizer.batch_decode(
            single_token_sequences, clean_up_tokenization_spaces=False
        )

    def _decode(self, ids: Sequence[int], **kwargs: bool) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False, **kwargs)
