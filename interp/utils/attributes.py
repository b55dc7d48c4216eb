"""Set an attribute for the duration of a context."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name`, and restore the instance's state for that name on exit."""
    previous, was_instance_attribute = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in vars(owner) and not was_instance_attribute:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)
