"""A judge behind any endpoint that implements OpenAI's chat API."""

import os

from PIL import Image

from interp.utils.storage import hash_values
from interp.views.page import encode_image_url

MAX_IMAGE_SIDE = 2048
MAX_ERROR_LENGTH = 500


class OpenAIJudge:
    """Sends each image and prompt to a vision-language model behind an OpenAI-compatible API.

    Args:
        model: The model's name at the endpoint. There is no default, as providers retire models.
        base_url: The endpoint. By default, that of the openai client.
        key_variable: The environment variable with the API key, which is never stored or shown.

    Raises:
        ImportError: The openai package is not installed.
        ValueError: `model` is empty, or `key_variable` is not set.
    """

    def __init__(
        self, model: str, base_url: str | None = None, key_variable: str = "OPENAI_API_KEY"
    ) -> None:
        try:
            from openai import OpenAI
        except ImportError:
            raise ImportError("OpenAIJudge needs the openai package: pip install openai") from None
        if not isinstance(model, str) or not model.strip():
            raise ValueError(f"model must name a model of the judge's endpoint, got {model!r}.")
        if not (key := os.environ.get(key_variable, "").strip()):
            raise ValueError(
                f"Set {key_variable} to the endpoint's key, or to any word if it needs none."
            )
        self.model = model
        self._client = OpenAI(api_key=key, base_url=base_url, max_retries=5)
        self._is_validated = False
        self.name = hash_values(model, str(self._client.base_url))

    def __repr__(self) -> str:
        return f"OpenAIJudge({self.model!r})"

    def validate_endpoint(self) -> None:
        """Send one request with a blank image, to test the URL, the key and the model's name.

        Raises:
            ConnectionError: If the endpoint returns no completion.
        """
        if not self._is_validated:
            self(Image.new("RGB", (64, 64), "white"), "Reply with the word OK.")
            self._is_validated = True

    def __call__(self, image: Image.Image | None, prompt: str) -> str:
        from openai import OpenAIError

        content: list[dict[str, object]] = [{"type": "text", "text": prompt}]
        if image is not None:
            url = encode_image_url(image, MAX_IMAGE_SIDE)
            content.insert(0, {"type": "image_url", "image_url": {"url": url}})
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model,
                messages=[{"role": "user", "content": content}],  # type: ignore[list-item, misc]
            )
        except OpenAIError as error:
            cause = str(error)
        else:
            # The client does not validate the body of an HTTP 200 response, which may be an error.
            try:
                reply = response.parse().choices[0].message.content
                if isinstance(reply, str | None):
                    return reply or ""
            except (AttributeError, LookupError, TypeError, ValueError):
                pass
            cause = f"the response holds no completion: {response.text}"
        # The server may quote the key, so the original exception is not chained.
        cause = cause.replace(self._client.api_key, "<key>")[:MAX_ERROR_LENGTH]
        raise ConnectionError(
            f"The judge {self.model!r} failed: {cause} Check the model's name, the endpoint and "
            "the key, then run again; earlier replies are stored."
        )
