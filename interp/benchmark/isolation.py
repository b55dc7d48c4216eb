"""Run conditions together, without losing the others when one fails."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from interp.data.examples import Example
from interp.engine.requests import Generation
from interp.experiments.methods import Method, build_method_requests, run_methods
from interp.experiments.redaction import redact_paths
from interp.experiments.result import BASELINE
from interp.hooked_vlm.model import HookedVLM
from interp.hooked_vlm.request_runner import validate_requests
from interp.runs.options import RunOptions

_MAX_MESSAGE_LENGTH = 400


def describe_error(error: Exception) -> str:
    """Return the exception's type and message on one line, without absolute paths."""
    message = redact_paths(f"{type(error).__name__}: {' '.join(str(error).split())}")
    return message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:_MAX_MESSAGE_LENGTH]}…"


def run_isolated[Output](
    run: Callable[[Mapping[str, Method]], Output], methods: Mapping[str, Method]
) -> tuple[list[Output], dict[str, str]]:
    """Call `run` on the baseline and all `methods`; if that fails, bisect to find the causes.

    Finished texts are stored, so the further calls do not generate them again.

    Returns:
        The outputs of the calls that succeeded, and the error of each method that fails alone.

    Raises:
        Exception: Whatever the baseline alone raises, since no method causes that.
    """
    outputs, errors, pending = [], {}, [list(methods)]
    while pending:
        names = pending.pop()
        try:
            outputs.append(run({BASELINE: Method()} | {name: methods[name] for name in names}))
        except Exception as error:
            if not names:
                raise
            if len(names) == 1:
                errors[names[0]] = describe_error(error)
            else:
                pending += [names[len(names) // 2 :], names[: len(names) // 2]]
            if len(names) == len(methods):
                pending.append([])
    return outputs, errors


def generate_isolated(
    model: HookedVLM,
    examples: Sequence[Example],
    methods: Mapping[str, Method],
    options: RunOptions,
) -> tuple[dict[str, list[Generation]], dict[str, str]]:
    """Return the texts of the baseline and of each method that runs, and the others' errors."""
    errors = {}
    for name, method in methods.items():  # So that an unsupported method does not split the run.
        try:
            requests = build_method_requests(model, examples[:1], method)
            decoding = method.decoding or options.decoding
            validate_requests(model, requests, replace(options, decoding=decoding))
        except Exception as error:
            errors[name] = describe_error(error)
    outputs, run_errors = run_isolated(
        lambda group: run_methods(model, examples, group, options),
        {name: method for name, method in methods.items() if name not in errors},
    )
    generations = {name: texts for output in outputs for name, texts in output.items()}
    ordered = {name: generations[name] for name in (BASELINE, *methods) if name in generations}
    return ordered, errors | run_errors
