"""The experiments of SSL (arXiv 2505.16146). `interp reproduce` prints their docstrings."""

from dataclasses import replace
from typing import Any

from interp.data.examples import Example
from interp.data.images import normalize_images
from interp.data.pope import SUBSETS, pope_questions, read_subsets
from interp.decoding.beam import Beam
from interp.decoding.code import CODE
from interp.decoding.dola import DoLa
from interp.decoding.opera import OPERA
from interp.decoding.vcd import VCD
from interp.experiments.compare import compare_over_seeds, time_conditions
from interp.experiments.judge import judge_answers, load_llava_bench
from interp.experiments.methods import Conditions, normalize_conditions, run_methods
from interp.experiments.openai_judge import OpenAIJudge
from interp.experiments.pope import ask_pope
from interp.experiments.sweeps import sweep_layers
from interp.latents.validation import validate_latents
from interp.papers.context import ExperimentContext
from interp.runs.options import RunOptions

MAX_NEW_TOKENS = 512
DECODING_METHODS = ("Beam", "DoLa", "VCD", "OPERA", "CODE")
_IMAGE_COUNT = 500
_GAMMAS = (0.2, 0.4, 0.6, 0.8, 1.0, 1.5)


def run_chair(context: ExperimentContext) -> Any:
    """CHAIR for SSL and five decoding methods, over five samples of images"""
    return _compare_over_seeds(context, _build_conditions(context))


def run_pope(context: ExperimentContext) -> Any:
    """POPE for SSL and five decoding methods"""
    if context.questions is None:
        questions = {
            name: pope_questions(
                context.evaluation_images, name, context.get_sample_size(_IMAGE_COUNT)
            )
            for name in SUBSETS
        }
    else:
        official_subsets = read_subsets(context.questions).items()
        questions = {
            name: subset[: context.limit and 6 * context.limit] for name, subset in official_subsets
        }
    return ask_pope(
        context.model,
        context.coco or context.evaluation_images,
        _build_conditions(context),
        questions,
        **context.options,
    )


def run_judge(context: ExperimentContext) -> Any:
    """a judge's scores on LLaVA-Bench, with and without SSL"""
    if context.questions is None or context.judge is None:
        raise ValueError("ssl-judge needs judge= and questions=, the LLaVA-Bench directory.")
    images, prompts = load_llava_bench(context.questions)
    if isinstance(context.judge, OpenAIJudge):
        context.judge.validate_endpoint()
    inputs = list(map(Example, normalize_images(images[: context.limit]), prompts))
    options = RunOptions(**context.options)
    baseline, steered = run_methods(
        context.model, inputs, normalize_conditions({"SSL": context.ssl}), options
    ).values()
    return judge_answers(baseline, steered, context.judge, name="SSL", cache_dir=options.cache_dir)


def run_strength_sweep(context: ExperimentContext) -> Any:
    """CHAIR at six values of gamma"""
    return _compare_over_seeds(
        context, {f"gamma {gamma}": context.ssl.replace_strength(gamma) for gamma in _GAMMAS}
    )


def run_fixed_alpha_ablation(context: ExperimentContext) -> Any:
    """SSL against steering with a fixed norm"""
    return _compare_over_seeds(
        context, {"SSL": context.ssl, "fixed alpha": replace(context.ssl, norm_scaled=False)}
    )


def run_reverse_ablation(context: ExperimentContext) -> Any:
    """SSL against Reverse-SSL"""
    return _compare_over_seeds(context, {"SSL": context.ssl, "Reverse-SSL": context.ssl.reverse()})


def run_layer_sweep(context: ExperimentContext) -> Any:
    """SSL at every layer"""
    return sweep_layers(
        context.model,
        context.sample_images(_IMAGE_COUNT, in_file_order=True),
        context.ssl,
        **context.options,
    )


def run_grid_sweep(context: ExperimentContext) -> Any:
    """SSL at every fourth layer and four values of gamma"""
    images = context.sample_images(_IMAGE_COUNT, in_file_order=True)
    layers = range(3, context.model.cfg.n_layers, 4)
    return sweep_layers(
        context.model, images, context.ssl, layers, strengths=_GAMMAS[:4], **context.options
    )


def run_timing(context: ExperimentContext) -> Any:
    """generation time of each method"""
    return time_conditions(
        context.model, context.sample_images(100), _build_conditions(context), **context.options
    )


def run_latent_validation(context: ExperimentContext) -> Any:
    """mine the two latents, and test them on held-out words"""
    return validate_latents(context.sae, *context.mining_result)


def _build_conditions(context: ExperimentContext) -> Conditions:
    code = CODE(description_tokens=context.options["max_new_tokens"])
    methods = Beam(), DoLa(), VCD(), OPERA(), code
    return {**dict(zip(DECODING_METHODS, methods, strict=True)), "SSL": context.ssl}


def _compare_over_seeds(context: ExperimentContext, conditions: Conditions) -> Any:
    # The paper has no random-direction control. One is added as a reference for SSL's effect.
    controls = "SSL" in conditions
    return compare_over_seeds(
        context.model,
        context.evaluation_images,
        conditions,
        context.get_sample_size(_IMAGE_COUNT),
        controls=controls,
        **context.options,
    )


EXPERIMENTS = {
    "chair": run_chair,
    "pope": run_pope,
    "judge": run_judge,
    "strength": run_strength_sweep,
    "fixed-alpha": run_fixed_alpha_ablation,
    "reverse": run_reverse_ablation,
    "layers": run_layer_sweep,
    "grid": run_grid_sweep,
    "time": run_timing,
    "latents": run_latent_validation,
}
