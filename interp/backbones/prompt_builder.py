"""Apply a template to a prompt, tokenize it and assign a role to every position."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

from jinja2 import TemplateError
from PIL import Image

from interp.backbones.chat import Conversation, Messages, PromptText, normalize_prompt
from interp.backbones.expansion import align_labels
from interp.backbones.message_spans import MARKER, iter_text_spans, replace_texts_with_markers
from interp.backbones.prompts import ProcessedImage, Prompt
from interp.core.tokens import Role, get_common_prefix_length

PLACEHOLDER = "<image>"
"""The image placeholder in a template. It is replaced by the family's image token."""
MAX_CHARACTERS_PER_TOKEN = 20
"""A prompt with more characters per context position is rejected before tokenization."""


class TokenizedPrompt(NamedTuple):
    """A prompt after templating and tokenization, before its images are expanded."""

    text: str
    token_ids: list[int]
    """Contains one placeholder token per image."""
    roles: list[Role]
    """The role of each token. A placeholder's is `Role.IMAGE`."""
    message_indices: list[int | None]
    """The index of the message whose content each token is; None for the template's tokens."""


class PromptBuilder(ABC):
    """The text side of a `Backbone`.

    Args:
        processor: The checkpoint's processor.
        template: Replaces the chat template. It contains `<image>` and `{prompt}`, once each.
        feature_token_id: The token at the positions of image features, if the config names one.
        indicator_ids: The tokens around features whose embeddings the model replaces too.

    Raises:
        ValueError: `template` is malformed.
    """

    default_template: str | None = None
    """The template for a family whose checkpoints have no chat template."""

    def __init__(
        self,
        processor: Any,
        template: str | None,
        feature_token_id: int | None,
        indicator_ids: Sequence[int],
    ) -> None:
        self.processor = processor
        self.processor_image_token = str(getattr(processor, "image_token", PLACEHOLDER))
        self.image_token = self.processor_image_token
        """The placeholder in templated text. Where the processor's is not a token, as in Ovis2,
        the feature token replaces it."""
        vocabulary, added_tokens = (
            processor.tokenizer.get_vocab(),
            processor.tokenizer.added_tokens_decoder,
        )
        if self.image_token not in vocabulary and feature_token_id in added_tokens:
            self.image_token = added_tokens[feature_token_id].content
        self.image_token_id = vocabulary.get(self.image_token, -1)
        indicators = [added_tokens[id_].content for id_ in indicator_ids if id_ in added_tokens]
        self._reserved_tokens = self.processor_image_token, self.image_token, *indicators
        template = template or self.default_template
        if not (template or getattr(processor, "chat_template", None)):
            template = self._select_default_template()
        self.template = template and template.replace(self.image_token, PLACEHOLDER)
        if self.template and [self.template.count(x) for x in ("{prompt}", PLACEHOLDER)] != [1, 1]:
            raise ValueError(
                f"template must contain {PLACEHOLDER} and {{prompt}}, once each; got {template!r}."
            )
        self._skeletons: dict[Conversation, str] = {}

    @property
    @abstractmethod
    def n_ctx(self) -> int:
        """The maximum sequence length."""

    def tokenize(self, question: PromptText | Messages, image_count: int) -> TokenizedPrompt:
        """Apply the template to text or chat messages, and tokenize the result.

        Raises:
            ValueError: `question` exceeds the context length or contains the image token, or the
                template does not support its messages.
        """
        conversation = normalize_prompt(question)
        if isinstance(conversation, str):
            conversation = Conversation((("user", (conversation,)),))
        text = "".join(conversation.texts)
        self._validate_length("prompt", text)
        if token := next((x for x in self._reserved_tokens if x in text), None):
            raise ValueError(
                f"Remove {token} from the prompt: the template inserts the image. "
                'To set its position, use a {"type": "image"} item in chat messages, or pass '
                "template= to the model."
            )
        conversation = conversation.add_image_items(image_count)
        text = self._apply_template(conversation)
        token_ids = self._token_ids(text)
        return TokenizedPrompt(text, token_ids, *self._label_tokens(conversation, text, token_ids))

    def encode_answer(self, text: str) -> list[int]:
        """Tokenize the start of an answer, as it follows the prompt in a conversation.

        Unless `text` starts with whitespace, it gets any space that the template puts before an
        assistant's text.
        """
        self._validate_length("continuation", text)
        if text and not text[0].isspace():
            text = self._answer_separator + text
        # A tokenizer may add a space to the start of a string, so `text` follows a character with
        # which it cannot merge.
        context = "a" if text[:1].isspace() else "\n"
        context_ids, token_ids = (
            self.processor.tokenizer.encode(x, add_special_tokens=False, verbose=False)
            for x in (context, context + text)
        )
        return token_ids[get_common_prefix_length([context_ids, token_ids]) :]

    def prompt(self, images: tuple[ProcessedImage, ...], question: TokenizedPrompt) -> Prompt:
        """Expand each image placeholder in `question`."""
        if any(any(image.margins) for image in images):
            question = self._insert_margins(images, question)
        ids, roles = list(question.token_ids), list(question.roles)
        message_indices = list(question.message_indices)
        image_positions = [position for position, role in enumerate(roles) if role is Role.IMAGE]
        for position, image in reversed(list(zip(image_positions, images, strict=True))):
            placeholder = slice(position, position + 1)
            ids[placeholder], roles[placeholder] = image.token_ids, image.roles
            message_indices[placeholder] *= len(image.token_ids)
        return Prompt(tuple(ids), tuple(roles), images, message_indices=tuple(message_indices))

    def fill_template(self, conversation: Conversation) -> str:
        """Return the text to give to the processor."""
        messages = conversation.to_messages()
        if not self.template:
            try:
                text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
            except TemplateError as error:
                raise ValueError(
                    f"This model's chat template rejects the messages: {error}"
                ) from None
            return text.replace(self.processor_image_token, self.image_token)
        if len(messages) > 1:
            raise ValueError(
                f"The template {self.template!r} supports one user message, but the prompt has "
                f"{len(messages)} messages. Pass one, or use a checkpoint with a chat template."
            )
        template = self.template.replace(PLACEHOLDER, self.image_token * conversation.image_count)
        return template.replace("{prompt}", "".join(conversation.texts))

    def run_processor(self, images: Sequence[Image.Image], text: str) -> Any:
        """Return the inputs that the processor itself builds for a whole, templated prompt."""
        options = {"add_special_tokens": False} if self._starts_with_bos(text) else {}
        text = text.replace(self.image_token, self.processor_image_token)
        nested_images = [list(images)] if images else None
        return self.processor(images=nested_images, text=[text], return_tensors="pt", **options)

    def _select_default_template(self) -> str:
        """Return the template for a checkpoint with no chat template."""
        if self._add_processor_text(self.image_token) == self.image_token:
            raise ValueError(
                f"This {type(self.processor).__name__} has no chat template. Pass the format that "
                'the model was trained on, as in template="USER: <image>\\n{prompt} ASSISTANT:".'
            )
        return PLACEHOLDER + "{prompt}"

    def _add_processor_text(self, text: str) -> str:
        """Add what the processor itself puts around a prompt, such as PaliGemma's BOS token."""
        if self.image_token not in text:
            return self._add_processor_text(self.image_token + text).replace(self.image_token, "")
        images = [[Image.new("RGB", (1, 1))] * text.count(self.image_token)]
        return self.processor.prepare_inputs_layout(images=images, text=[text])[1][0]

    def _insert_margins(
        self, images: Sequence[ProcessedImage], question: TokenizedPrompt
    ) -> TokenizedPrompt:
        """Return `question` tokenized with each image's margins around its placeholder."""
        text, *parts = question.text.split(self.image_token)
        for image, part in zip(images, parts, strict=True):
            text += self.image_token.join(image.margins) + part
        token_ids = self._token_ids(text)
        return TokenizedPrompt(
            text, token_ids, *align_labels(token_ids, question, self.image_token_id)
        )

    @cached_property
    def _answer_separator(self) -> str:
        """The whitespace between the end of a prompt and an assistant's text."""
        turns = (("user", ("a",)), ("assistant", (marker := MARKER.format(0),)), ("user", ("a",)))
        prompt_text = self._apply_template(Conversation(turns[:1]))
        if not self.template:
            prefix, has_answer, _ = self._apply_template(Conversation(turns)).partition(marker)
            if has_answer and prefix.startswith(prompt_text):
                separator = prefix.removeprefix(prompt_text)
                return separator if separator.isspace() else ""
        last_token = self.processor.tokenizer.decode(self._token_ids(prompt_text)[-1:])
        return "" if last_token[-1:].isspace() else " "

    def _validate_length(self, name: str, text: str) -> None:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.n_ctx:
            raise ValueError(
                f"A {name} of {len(text):,} characters cannot fit this model's context of "
                f"{self.n_ctx} tokens. Shorten it."
            )

    def _label_tokens(
        self, conversation: Conversation, text: str, token_ids: list[int]
    ) -> tuple[list[Role], list[int | None]]:
        """Return the role and the message index of each token."""
        marked = replace_texts_with_markers(conversation)
        if marked not in self._skeletons:
            self._skeletons[marked] = self._apply_template(marked)
        spans = list(iter_text_spans(conversation, self._skeletons[marked], text))
        image_positions = [x for x, id_ in enumerate(token_ids) if id_ == self.image_token_id]
        if len(image_positions) != conversation.image_count:
            raise ValueError(
                f"This model's template keeps {len(image_positions)} of the prompt's "
                f"{conversation.image_count} images. Put them in the user's messages."
            )
        is_system = [role == "system" for role, _ in conversation.turns]
        count_tokens = self._build_token_counter(text, token_ids, len(spans))
        message_indices: list[int | None] = [None] * len(token_ids)
        text_start = len(token_ids)
        for index, *offsets in spans:
            start, stop = map(count_tokens, offsets)
            message_indices[start:stop] = [index] * (stop - start)
            text_start = text_start if is_system[index] else min(text_start, start)
        prompt_start, positions = text_start, iter(image_positions)
        for index, (_, parts) in enumerate(conversation.turns):
            for position in islice(positions, parts.count(None)):
                message_indices[position] = index
                if position < text_start and not is_system[index]:
                    prompt_start = position + 1
        bos_token_id = self.processor.tokenizer.bos_token_id
        roles = [Role.SYSTEM] * prompt_start + [Role.PROMPT] * (len(token_ids) - prompt_start)
        for position, (id_, message) in enumerate(zip(token_ids, message_indices, strict=True)):
            if id_ == self.image_token_id:
                roles[position] = Role.IMAGE
            elif id_ == bos_token_id or (message is not None and is_system[message]):
                roles[position] = Role.SYSTEM
        return roles, message_indices

    def _build_token_counter(
        self, text: str, token_ids: list[int], span_count: int
    ) -> Callable[[int], int]:
        """Return a function from an offset in `text` to the number of tokens that end by there."""
        if span_count > 1:  # Tokenizing each prefix would take quadratic time.
            encoding = self._encode(text, return_offsets_mapping=True)
            if encoding["input_ids"] == token_ids and "offset_mapping" in encoding:
                stops = list(accumulate((stop for _, stop in encoding["offset_mapping"]), max))
                return partial(bisect_right, stops)
        return lambda offset: get_common_prefix_length([self._token_ids(text[:offset]), token_ids])

    def _apply_template(self, conversation: Conversation) -> str:
        text = self.fill_template(conversation)
        has_chat_template = getattr(self.processor, "chat_template", None)
        return (
            text if has_chat_template or self.default_template else self._add_processor_text(text)
        )

    def _token_ids(self, text: str) -> list[int]:
        return self._encode(text)["input_ids"]

    def _starts_with_bos(self, text: str) -> bool:
        bos_token = self.processor.tokenizer.bos_token
        return bool(bos_token) and text.startswith(bos_token)

    def _encode(self, text: str, return_offsets_mapping: bool = False) -> Any:
        tokenizer = self.processor.tokenizer
        options = getattr(self.processor, "text_kwargs", None) or {}
        adds_tokens = options.get("add_special_tokens", True) and not self._starts_with_bos(text)
        return tokenizer(
            text,
            add_special_tokens=adds_tokens,
            return_offsets_mapping=return_offsets_mapping and tokenizer.is_fast,
            verbose=False,
        )
