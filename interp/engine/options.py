"""The options of a run, and their types as keyword arguments."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Self, TypedDict

from pydantic import PlainValidator

from interp.core.tokens import Role
from interp.decoding.base import Decoding, DecodingField
from interp.decoding.greedy import Greedy
from interp.utils.fields import PositiveInt, ValidatedFields

_CONSUME_ITERATOR = PlainValidator(lambda x: tuple(x) if isinstance(x, Iterator) else x)


@dataclass(frozen=True)
class Options(ValidatedFields):
    """The keyword arguments of every function that generates.

    Args:
        decoding: The decoding method.
        max_new_tokens: The maximum number of tokens to generate per request.
        stop_ids: Token ids that end a sequence, in addition to the model's EOS tokens.
        first_logits: Token ids whose logits are stored, before any `LogitEdit` or contrast, at the
            step that selects the first non-whitespace token.
        logprobs: Store each new token's log-probability in `Generation.logprobs`. It is the model's
            under all the interventions, before the decoding method's temperature, truncation or
            contrast.
        record: What is stored in each generation's `activations`: layers, for their
            `hook_resid_post`, or full names of hook points.
        record_roles: The roles of the positions to record.
        batch_size: The maximum number of concurrent sequences. The default depends on the device
            and its free memory.
        kv_bytes: The maximum size of the KV cache. The default is a fraction of free memory.
        compile: Whether a GPU replays decode steps as CUDA graphs. By default it does, unless there
            are Python hooks. It does not change the tokens.
        progress: Show a progress bar after two seconds.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: `max_new_tokens`, `batch_size` or `kv_bytes` is below 1.
    """

    decoding: DecodingField = field(default_factory=Greedy)
    max_new_tokens: PositiveInt = 512
    stop_ids: Collection[int] = ()
    first_logits: Sequence[int] = ()
    record: Annotated[Iterable[int | str] | int | str, _CONSUME_ITERATOR] = ()
    record_roles: Annotated[Iterable[str] | str, _CONSUME_ITERATOR] = tuple(Role)
    batch_size: PositiveInt | None = None
    kv_bytes: PositiveInt | None = None
    compile: bool | None = None
    progress: bool = True
    logprobs: bool = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        names = [option.name for option in fields(cls)]
        if unknown := set(kwargs) - set(names):
            raise TypeError(
                f"There is no option {min(unknown)!r}. Choose from: {', '.join(names)}."
            )
        return super().__new__(cls)


class EngineKwargs(TypedDict, total=False):
    """The fields of `Options` that do not affect the output."""

    batch_size: int | None
    kv_bytes: int | None
    compile: bool | None
    progress: bool


class DecodingKwargs(EngineKwargs, total=False):
    """Adds the fields of `Options` that determine the tokens."""

    decoding: Decoding
    max_new_tokens: int
    stop_ids: Collection[int]


class GenerateKwargs(DecodingKwargs, total=False):
    """Every field of `Options`."""

    first_logits: Sequence[int]
    logprobs: bool
    record: Iterable[int | str] | int | str
    record_roles: Iterable[str] | str
