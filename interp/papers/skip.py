r"""The experiments of Skip \n (arXiv 2402.01345). `interp reproduce` prints their docstrings."""

from typing import Any, Unpack

from interp.decoding.beam import Beam
from interp.decoding.sample import Sample
from interp.experiments.compare import compare
from interp.experiments.methods import Conditions, Method
from interp.experiments.result import BASELINE, Result
from interp.experiments.sweeps import sweep_strengths
from interp.interventions.newlines import ParagraphBreak, SkipNewline
from interp.papers.context import ExperimentContext
from interp.papers.settings import ONE_PARAGRAPH
from interp.runs.options import DecodingRunKwargs

MAX_NEW_TOKENS = 1024
_IMAGE_COUNT = 5000
_METHODS = {
    "MiHO": Method((SkipNewline(),)),
    "MiHI": Method(prompt=ONE_PARAGRAPH["P1"]),
    "MiHO + MiHI": Method((SkipNewline(),), prompt=ONE_PARAGRAPH["P1"]),
}


def run_greedy(context: ExperimentContext) -> Any:
    """MiHO, MiHI and both, with greedy decoding"""
    return _compare_conditions(context, _METHODS)


def run_sampling(context: ExperimentContext) -> Any:
    """MiHO, MiHI and both, with sampling"""
    return _compare_conditions(context, _METHODS, decoding=Sample())


def run_beam_search(context: ExperimentContext) -> Any:
    """MiHO, MiHI and both, with beam search of width 5"""
    return _compare_conditions(context, _METHODS, decoding=Beam())


def run_equal_length(context: ExperimentContext) -> Any:
    """each method against the baseline, with both captions truncated to the shorter"""
    return _compare_conditions(context, _METHODS).equal_length


def run_break_analysis(context: ExperimentContext) -> Any:
    """CHAIR before and after the first paragraph break"""
    table = _compare_conditions(context, {}).breaks.query(f"condition == {BASELINE!r}")
    return table.drop(columns="condition").rename(columns={"part": "condition"})


def run_attack(context: ExperimentContext) -> Any:
    """a paragraph break forced after the first, second or third sentence"""
    return _compare_conditions(context, {f"Attack-{k}": ParagraphBreak(after=k) for k in (1, 2, 3)})


def run_prompt_comparison(context: ExperimentContext) -> Any:
    """MiHI with each of its five prompts"""
    return _compare_conditions(
        context, {name: Method(prompt=prompt) for name, prompt in ONE_PARAGRAPH.items()}
    )


def run_penalty_sweep(context: ExperimentContext) -> Any:
    """MiHO at six finite penalties"""
    return sweep_strengths(
        context.model,
        context.sample_images(_IMAGE_COUNT),
        SkipNewline(),
        (0.5, 1, 2, 4, 8, 16),
        **context.options,
    )


def _compare_conditions(
    context: ExperimentContext, conditions: Conditions, **options: Unpack[DecodingRunKwargs]
) -> Result:
    return compare(
        context.model,
        context.sample_images(_IMAGE_COUNT),
        conditions,
        **(context.options | options),
    )


EXPERIMENTS = {
    "greedy": run_greedy,
    "sampled": run_sampling,
    "beam": run_beam_search,
    "equal-length": run_equal_length,
    "breaks": run_break_analysis,
    "attack": run_attack,
    "prompts": run_prompt_comparison,
    "penalty": run_penalty_sweep,
}
