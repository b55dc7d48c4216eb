"""Parse conditions and metrics on the command line, such as "ssl.safetensors + Beam(width=3)"."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import interp

_DECODING_NAMES = (
    *("Greedy", "Sample", "Beam", "DoLa", "VCD", "OPERA", "CODE", "Recheck"),
    *("DeCo", "FirstLogitBoosting"),
)
_INTERVENTION_NAMES = (
    *("SkipNewline", "ParagraphBreak", "Knockout"),
    *("PAI", "Devils", "VISTA", "VHR", "ProjectAway"),
)
_METHOD_NAMES = (*_DECODING_NAMES, *_INTERVENTION_NAMES)
_METRIC_NAMES = ("ExactMatch", "VQAAccuracy", "AnswerLogProb", "ChairMetric", "PopeMetric")
METRIC_HELP = (
    f"One of {', '.join(_METRIC_NAMES)}, with optional arguments in Python syntax, such as "
    "\"ExactMatch('label')\" for the column label. Repeat the flag for several."
)
CONDITION_HELP = (
    f"A file from mine or save_interventions, or one of {', '.join(_METHOD_NAMES)}, with "
    "optional arguments in Python syntax; combine several with +."
)


def parse_condition(text: str) -> Any:
    """Return the `Method` that `text` describes. Arguments must be literals; no code runs."""
    method = interp.Method()
    terms = [text] if Path(text).is_file() else re.split(r"\+(?![^()]*\))", text)
    for component in (component for term in terms for component in _parse_term(term.strip())):
        if type(component).__name__ not in _DECODING_NAMES:
            method = replace(method, interventions=(*method.interventions, component))
        elif method.decoding:
            raise ValueError(f"{text!r} has two decoding methods. Keep one.")
        else:
            method = replace(method, decoding=component)
    return method


def load_ssl(path: str) -> Any:
    """Return the `SSL` in the file that --ssl names."""
    interventions = interp.load_interventions(path)
    if [type(intervention) for intervention in interventions] != [interp.SSL]:
        raise ValueError(f"--ssl {path} must contain exactly one SSL, got {interventions}.")
    return interventions[0]


def parse_metric(text: str) -> Any:
    """Return the built-in metric that `text` describes."""
    if (metric := _build_object(text, _METRIC_NAMES)) is None:
        raise ValueError(f"There is no metric {text!r}. Expected: {METRIC_HELP}")
    return metric


def _parse_term(term: str) -> list[Any]:
    """Return the interventions in the file `term`, or the object that the call `term` builds."""
    if Path(term).expanduser().is_file():
        return interp.load_interventions(term)
    if (component := _build_object(term, _METHOD_NAMES)) is None:
        raise ValueError(f"There is no file or method {term!r}. Expected: {CONDITION_HELP}")
    return [component]


def _build_object(term: str, class_names: Sequence[str]) -> Any:
    """Evaluate the call `term`, or return None if its name is not among `class_names`."""
    name, parenthesis, argument_text = term.partition("(")
    key = re.sub(r"[-_ ]", "", name.lower())
    class_name = next((x for x in class_names if x.lower() in (key, f"{key}metric")), None)
    if class_name is None:
        return None
    try:
        call: Any = ast.parse(f"f({argument_text if parenthesis else ')'}", mode="eval").body
        if not isinstance(call.func, ast.Name):
            raise SyntaxError
        arguments = [ast.literal_eval(node) for node in call.args]
        keyword_arguments = {
            keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords
        }
    except (SyntaxError, ValueError, AttributeError):
        raise ValueError(
            f"Cannot parse {term!r}. Use a call with literal arguments, such as Beam(width=3)."
        ) from None
    return getattr(interp, class_name)(*arguments, **keyword_arguments)
