"""Store the replies of a model behind an API, so that no request is sent twice."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress

from PIL import Image

from interp.utils.storage import PathLike, get_cache_directory, hash_values, write_atomically


def get_stored_reply(
    judge: Callable[..., str],
    image: Image.Image | None,
    prompt: str,
    attempt: object,
    cache_dir: PathLike | None,
) -> str:
    """Read the stored reply. If it is missing or corrupt, request and store a new one."""
    if not (name := getattr(judge, "name", None)):
        return judge(image, prompt)
    pixels = () if image is None else (image.size, image.tobytes())
    key = hash_values(name, *pixels, prompt, attempt)
    path = get_cache_directory(cache_dir) / "judge" / f"{key}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        if record["format"] == 1 or record["checksum"] == hash_values(record["reply"]):
            return record["reply"]
    reply = judge(image, prompt)
    record = {"format": 2, "reply": reply, "checksum": hash_values(reply)}
    try:
        write_atomically(path, json.dumps(record).encode())
    except OSError as error:
        message = f"The judge's replies cannot be stored in {path.parent}: {error.strerror}."
        warnings.warn(message, stacklevel=1)
    return reply
