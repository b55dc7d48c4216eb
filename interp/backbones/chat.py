"""Chat messages as a hashable prompt."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from interp.data.examples import is_chat
from interp.data.images import ImageInput, split_images

Messages = Iterable[Mapping[str, Any]]
"""transformers' format: each has a "role", and a "content" that is text or a list of items."""
Turn = tuple[str, tuple[str | None, ...]]
"""A message's role and its parts. A part is text, or None for an image item."""
MESSAGE_ROLES = ("system", "user", "assistant")
_REMOTE_PREFIXES = ("http://", "https://", "data:")


@dataclass(frozen=True)
class Conversation:
    """Parsed chat messages."""

    turns: tuple[Turn, ...]
    embedded_images: tuple[Any, ...] = field(default=(), hash=False, repr=False)
    """If any image item holds its image: the image of each item, or None for a placeholder."""

    @property
    def texts(self) -> list[str]:
        """The text parts of all messages, in order."""
        return [part for _, parts in self.turns for part in parts if part is not None]

    @property
    def image_count(self) -> int:
        """The number of image items."""
        return sum(parts.count(None) for _, parts in self.turns)

    def __str__(self) -> str:
        return "\n".join(f"{role}: {''.join(filter(None, parts))}" for role, parts in self.turns)

    def add_image_items(self, image_count: int) -> "Conversation":
        """Return it with `image_count` image items. If it has none, they lead the first user turn.

        Raises:
            ValueError: It has image items, but not `image_count` of them.
        """
        if self.image_count:
            _validate_placeholder_count(self.image_count, image_count)
            return self
        turns, index = list(self.turns), [role for role, _ in self.turns].index("user")
        turns[index] = "user", (None,) * image_count + turns[index][1]
        return Conversation(tuple(turns))

    def to_messages(self) -> list[dict[str, Any]]:
        """Return the messages in transformers' format, with a placeholder for each image."""
        return [
            {
                "role": role,
                "content": [
                    {"type": "image"} if part is None else {"type": "text", "text": part}
                    for part in parts
                ],
            }
            for role, parts in self.turns
        ]


PromptText = str | Conversation


def normalize_prompt(prompt: PromptText | Messages) -> PromptText:
    """Return text as it is, and a list of chat messages as a `Conversation`.

    Raises:
        TypeError: `prompt` is neither, or a message is malformed.
        ValueError: A role is unknown, an image is a URL, or the last message is not the user's.
    """
    if isinstance(prompt, PromptText):
        return prompt
    if not is_chat(prompt):
        raise TypeError(
            f"A prompt must be a string or a list of chat messages, got {prompt!r:.200}."
        )
    messages = list(map(_parse_message, prompt))
    if (last_role := messages[-1][0]) != "user":
        raise ValueError(
            f"The last message has role={last_role!r}. End with a 'user' message, and pass any "
            "start of the answer as continuation=."
        )
    turns = tuple((role, tuple(text for text, _ in items)) for role, items in messages)
    images = tuple(image for _, items in messages for text, image in items if text is None)
    return Conversation(turns, images if any(x is not None for x in images) else ())


def bind_images(image_input: ImageInput, prompt: PromptText) -> tuple[ImageInput, PromptText]:
    """Move the images that are embedded in `prompt` into `image_input`, in order of appearance.

    Raises:
        ValueError: The number of images differs from the number of placeholders.
    """
    if isinstance(prompt, str) or not prompt.embedded_images:
        return image_input, prompt
    passed_images = list(split_images(image_input))
    _validate_placeholder_count(sum(x is None for x in prompt.embedded_images), len(passed_images))
    images = tuple(passed_images.pop(0) if x is None else x for x in prompt.embedded_images)
    return images[0] if len(images) == 1 else images, Conversation(prompt.turns)


def describe_prompt(prompt: PromptText) -> str | list[dict[str, Any]]:
    """Return the prompt as JSON data: its text, or its chat messages."""
    return prompt if isinstance(prompt, str) else prompt.to_messages()


def _validate_placeholder_count(placeholder_count: int, image_count: int) -> None:
    if placeholder_count != image_count:
        raise ValueError(
            f'The messages have {placeholder_count} {{"type": "image"}} placeholders, but '
            f"{image_count} images were passed for them. Pass one image per placeholder: a tuple "
            "for several, or None for none."
        )


def _parse_message(message: Any) -> tuple[str, list[tuple[str | None, Any]]]:
    """Return the role, and the text and the image of each content item."""
    match message:
        case {"role": role} if role not in MESSAGE_ROLES:
            raise ValueError(f"A message's role must be one of {MESSAGE_ROLES}, got {role!r}.")
        case {"role": role, "content": str(text)}:
            return role, [(text, None)]
        case {"role": role, "content": [*items]} if items:
            return role, list(map(_parse_item, items))
    raise TypeError(
        'A chat message must be {"role": ..., "content": ...}, with text or a non-empty list as '
        f"its content; got {message!r:.200}."
    )


def _parse_item(item: Any) -> tuple[str | None, Any]:
    match item:
        case {"type": "text", "text": str(text)}:
            return text, None
        case {"type": "image"} if item.get("base64") is None:
            sources = (item.get(key) for key in ("image", "path", "url"))
            image = next((source for source in sources if source is not None), None)
            if isinstance(image, str) and image.startswith(_REMOTE_PREFIXES):
                raise ValueError(
                    f"The image {image:.100} is a URL. Pass a local path or a PIL image, such as "
                    "the result of transformers.image_utils.load_image(url)."
                )
            return None, image
    raise TypeError(
        'A content item must be {"type": "text", "text": ...}, {"type": "image"} or '
        f'{{"type": "image", "image": <path or PIL image>}}; got {item!r:.200}.'
    )
