"""Write the Python code that reproduces an explorer's state."""

from collections.abc import Iterator
from typing import NamedTuple

from interp.explorer.analysis import (
    COMPONENT_COUNT,
    INDEXED_EXAMPLE_COUNT,
    SEARCH_RESULT_COUNT,
    get_first_token_id,
)
from interp.explorer.panels import Panels
from interp.explorer.state import is_decoder_sae

_MAX_LINE_LENGTH = 120


class VariableNames(NamedTuple):
    """The expressions by which the user's code refers to the explorer's arguments.

    `index` is None if the explorer builds its own.
    """

    model: str = "model"
    examples: str = "examples"
    sae: str = "sae"
    metrics: str = "metrics"
    index: str | None = None  # type: ignore[assignment]


def format_python(panels: Panels, names: VariableNames) -> str:
    """Return code that computes what `panels` displays. A user's text appears only as a literal."""
    sections = [
        ["import interp"],
        _format_caption(panels, names),
        _format_word(panels, names),
        _format_latents(panels, names),
        _format_edit(panels, names),
    ]
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines))) + "\n"


def _format_caption(panels: Panels, names: VariableNames) -> Iterator[str]:
    example = f"{names.examples}[{panels.state.example_index}]"
    limit = panels.analysis.max_new_tokens
    yield f"[generation] = {names.model}.generate([{example}], max_new_tokens={limit})"
    if "detection" in panels.tasks:
        arguments = names.model, "generation", 'detectors="yes_no"'
        yield _format_call("detections", "interp.detect_hallucinations", *arguments)


def _format_word(panels: Panels, names: VariableNames) -> Iterator[str]:
    if (token_index := panels.state.token_index) is None:
        return
    yield f"token_index = {token_index}  # {''.join(panels.word_tokens)!r}"
    yield f"attribution = interp.attribute({names.model}, generation, tokens=token_index)"
    components = {"head_effects": '"head"'}
    if is_decoder_sae(panels.analysis.sae):
        components["latent_effects"] = names.sae
    for variable, component in components.items():
        arguments = f"components={component}", 'sort_by="support"', f"verify_top={COMPONENT_COUNT}"
        function = "interp.attribute_components"
        yield _format_call(variable, function, names.model, "generation", "token_index", *arguments)


def _format_latents(panels: Panels, names: VariableNames) -> Iterator[str]:
    latent, search, index = panels.state.latent, panels.state.search, names.index or "index"
    if latent is None and search is None:
        return
    if names.index is None:
        examples = f"{names.examples}[:{INDEXED_EXAMPLE_COUNT}]"
        limit = f"max_new_tokens={panels.analysis.max_new_tokens}"
        yield _format_call("index", "interp.index_latents", names.model, names.sae, examples, limit)
    if isinstance(search, tuple):
        yield f"matches = {index}.search_region(generation.image, {search}, {SEARCH_RESULT_COUNT})"
    elif search is not None:
        yield f"matches = {index}.search({search!r}, {SEARCH_RESULT_COUNT})"
        if "label search" in panels.tasks:
            yield f"label_matches = {index}.search_labels({search!r}, {SEARCH_RESULT_COUNT})"
        if (panels.index or panels.analysis.empty_index).has_logit_effects:
            token_id = get_first_token_id(panels.analysis.model, search)
            yield f"promoting = {index}.promoting({token_id}, {SEARCH_RESULT_COUNT})"
    if "label" in panels.tasks:
        yield f"labels = interp.label_latents({names.model}, {index}, {latent})"
    if latent is not None:
        yield f"latent_view = interp.view_latents({index}, {latent})"
        yield f"token_view = interp.view_tokens({names.model}, generation, {names.sae}, {latent})"


def _format_edit(panels: Panels, names: VariableNames) -> Iterator[str]:
    state, analysis = panels.state, panels.analysis
    if not state.edit:
        return
    start = state.token_index or 0
    yield "edit = ["
    yield from (f"    {x}," for x in state.edit.format_interventions(analysis.sae, names.sae))
    yield "]"
    if state.token_index is not None:
        yield _format_call(
            "scored",
            f"{names.model}.score_continuations",
            "[generation.image] * 2",
            "generation.prompt",
            "[[], edit]",
            f"continuation=[*generation.continuation, *generation.token_ids[:{start + 1}]]",
        )
    yield _format_call(
        "[edited]",
        f"{names.model}.generate",
        "[generation.image]",
        "generation.prompt",
        "edit",
        f"continuation=[*generation.continuation, *generation.token_ids[:{start}]]",
        f"max_new_tokens={analysis.max_new_tokens - start}",
    )
    if state.sweep_count is not None:
        metrics = None if analysis.metrics is None else names.metrics
        if state.sweep_category is not None:
            metrics = f'interp.MentionRate("{state.sweep_category}")'
        yield _format_call(
            "result",
            "interp.compare",
            names.model,
            f"{names.examples}[:{state.sweep_count}]",
            f'{{"{state.edit}": edit}}',
            *([] if metrics is None else [f"metrics={metrics}"]),
            "controls=True",
            f"max_new_tokens={analysis.max_new_tokens}",
        )
        yield "interp.report(result)"


def _format_call(target: str, function: str, *arguments: str) -> str:
    line = f"{target} = {function}({', '.join(arguments)})"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    return "\n".join([f"{target} = {function}(", *(f"    {x}," for x in arguments), ")"])
