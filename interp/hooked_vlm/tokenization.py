"""TransformerLens's conversions between text and tokens."""

from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from interp.backbones.prompts import Prompt
from interp.engine.requests import Generation
from interp.hooked_vlm.hooks import HookRoot
from interp.utils.validation import validate_integer


class TokenizationMixin(HookRoot):
    """Converts plain text, without the chat template. `prepare` builds the model's input."""

    def to_tokens(
        self,
        input: str | list[str],
        prepend_bos: bool | None = None,
        padding_side: Literal["left", "right"] | None = None,
        move_to_device: bool = True,
        truncate: bool = True,
    ) -> Int[Tensor, "batch pos"]:
        """Tokenize text.

        Args:
            input: One text or several.
            prepend_bos: Unless False, each row starts with the tokenizer's BOS token, if any.
            padding_side: The side on which shorter rows are padded. By default, the tokenizer's.
            move_to_device: Return the ids on the model's device, and not on the CPU.
            truncate: Cut each row to `cfg.n_ctx` tokens.

        Returns:
            A row of token ids for each text.

        Raises:
            TypeError: `input` is not text.
        """
        texts, tokenizer = [input] if isinstance(input, str) else input, self._get_tokenizer()
        if not (isinstance(texts, list | tuple) and texts and {*map(type, texts)} <= {str}):
            raise TypeError(
                f"input must be a string or a list of strings, got {input!r}. For the tokens of an "
                "image and a prompt, use model.prepare(image, prompt).token_ids."
            )
        has_bos = prepend_bos is not False and tokenizer.bos_token_id is not None
        prefix, stop = [tokenizer.bos_token_id] * has_bos, self.backbone.n_ctx if truncate else None
        rows = tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        tokens = pad_sequence(
            [torch.tensor((prefix + row)[:stop], dtype=torch.long) for row in rows],
            batch_first=True,
            padding_value=tokenizer.pad_token_id or 0,
            padding_side=padding_side or tokenizer.padding_side,
        )
        return tokens.to(self.backbone.device) if move_to_device else tokens

    def to_str_tokens(self, input: Any, prepend_bos: bool | None = None) -> list[Any]:
        """Split text or token ids into the text of each token.

        Args:
            input: Text; token ids; the result of `prepare` or a generation, for all of its
                positions; or a list of those.
            prepend_bos: As in `to_tokens`, for text.

        Returns:
            Each token's text within a sentence, as `to_single_token` takes it. A list of inputs
            gives a list for each.

        Raises:
            ValueError: The token ids have several rows.
        """
        if isinstance(input, str):
            input = self.to_tokens(input, prepend_bos, move_to_device=False)
        elif isinstance(input, Prompt | Generation):
            input = [*getattr(input, "prompt_ids", ()), *input.token_ids]
        elif isinstance(input, list | tuple) and not all(isinstance(x, int) for x in input):
            return [self.to_str_tokens(item, prepend_bos) for item in input]
        token_ids = torch.atleast_1d(torch.as_tensor(input).squeeze())
        if token_ids.ndim > 1:
            raise ValueError(
                f"input must be one row of token ids, got shape {list(token_ids.shape)}. "
                "Pass list(input) for several rows."
            )
        return self.backbone.vocabulary.decode_tokens(token_ids.tolist())

    def to_string(self, tokens: Any) -> str | list[str]:
        """Decode token ids, including special tokens.

        Args:
            tokens: One id, a row of ids, or `[batch, pos]` ids.

        Returns:
            The text, or a text for each row of a batch.

        Raises:
            ValueError: `tokens` has more than two axes.
        """
        token_ids = torch.as_tensor(tokens, dtype=torch.long)
        if validate_integer("tokens.ndim", token_ids.ndim, high=2) == 2:
            return [str(self.to_string(row)) for row in token_ids]
        ids = token_ids.view(-1).tolist()
        return self._get_tokenizer().decode(ids, clean_up_tokenization_spaces=False)

    def to_single_token(self, token: str | int) -> int:
        """Convert one token to its id.

        Args:
            token: The token's text within a sentence, such as " dog", or its id.

        Returns:
            The token id.

        Raises:
            ValueError: The text is not a single token, or the id is out of range.
        """
        if not isinstance(token, str):
            return validate_integer("token id", token, high=self.backbone.config.vocab_size - 1)
        return self.backbone.vocabulary.get_token_id(token)

    def _get_tokenizer(self) -> Any:
        return self.backbone.vocabulary.tokenizer
