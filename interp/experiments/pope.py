"""Evaluate a model on POPE's questions under several conditions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from interp.data.coco import Coco, CocoSample
from interp.data.pope import SUBSETS, PopeQuestion, pope_questions
from interp.engine.requests import Generation
from interp.experiments.methods import (
    Conditions,
    build_run_metadata,
    normalize_conditions,
    run_methods,
    validate_no_prompt_override,
)
from interp.experiments.pope_result import PopeResult
from interp.experiments.reasoning import is_reasoning, remove_reasoning
from interp.hooked_vlm.arguments import build_examples
from interp.hooked_vlm.model import HookedVLM
from interp.runs.options import DecodingRunKwargs, RunOptions


def ask_pope(
    model: HookedVLM,
    images: Iterable[CocoSample],
    conditions: Conditions | None = None,
    questions: Mapping[str, Sequence[PopeQuestion]] | None = None,
    *,
    suffix: str = "",
    **options: Unpack[DecodingRunKwargs],
) -> PopeResult:
    """Score the unmodified model and each condition on POPE.

    A question that occurs in several subsets is run once. If the model writes a <think> block, the
    answer and its margin are read after the block; a block that is not closed gives a wrong answer.

    Args:
        model: The model to run.
        images: Images from `load_coco`, including that of every question.
        conditions: As in `compare`, but without their own prompts.
        questions: The questions by subset name, from `read_questions` or `pope_questions`. By
            default the three subsets are built from `images`.
        suffix: Text to append to each question.
        **options: The fields of `interp.RunOptions`.

    Returns:
        The answers and scores of every condition and subset.

    Raises:
        TypeError: `questions` is not a mapping to non-empty sequences.
        ValueError: A condition has its own prompt, or a question's image is not in `images`.
    """
    methods = normalize_conditions(conditions or {})
    images_by_id = {image.image_id: image for image in images}
    validate_no_prompt_override(methods)
    if questions is None:
        questions = {subset: pope_questions(images_by_id.values(), subset) for subset in SUBSETS}
    if not isinstance(questions, Mapping) or not questions or not all(questions.values()):
        raise TypeError(
            'questions must map names to questions, as in {"random": read_questions(path)}.'
        )
    unique_questions = list(
        dict.fromkeys(
            (question.image_id, question.text)
            for subset_questions in questions.values()
            for question in subset_questions
        )
    )
    if missing_ids := {image_id for image_id, _ in unique_questions} - set(images_by_id):
        raise ValueError(
            f"{len(missing_ids)} of the questions' image ids, such as {min(missing_ids)}, are not "
            "in images. The official questions need COCO's val2014."
        )
    examples = build_examples(
        [images_by_id[image_id] for image_id, _ in unique_questions],
        [text + suffix for _, text in unique_questions],
    )
    yes_ids, no_ids = model.vocabulary.yes_and_no_ids
    run_options = RunOptions(**options, first_logits=yes_ids + no_ids)
    first_options = run_options
    if not any((x.decoding or run_options.decoding).removes_tokens for x in methods.values()):
        # Only the first sentence is scored, but an early stop would change a beam ranking.
        stop_ids = options.get("stop_ids", model.vocabulary.period_token_ids)
        first_options = replace(run_options, stop_ids=stop_ids)
    generations = run_methods(model, examples, methods, first_options)
    if any(is_reasoning(model.vocabulary, x) for outputs in generations.values() for x in outputs):
        generations = run_methods(model, examples, methods, run_options)
        generations = {
            name: remove_reasoning(model, examples, methods[name], outputs, run_options)
            for name, outputs in generations.items()
        }
    records = []
    for name, outputs in generations.items():
        outputs_by_question = dict(zip(unique_questions, outputs, strict=True))
        records += [
            {
                "condition": name,
                "subset": subset,
                **_build_answer_record(
                    question, outputs_by_question[question.image_id, question.text], len(yes_ids)
                ),
            }
            for subset, subset_questions in questions.items()
            for question in subset_questions
        ]
    settings = {**build_run_metadata(model, methods, RunOptions(**options)), "suffix": suffix}
    asked_images = dict.fromkeys(images_by_id[image_id] for image_id, _ in unique_questions)
    return PopeResult(pd.DataFrame(records), settings, Coco(asked_images))


def _build_answer_record(
    question: PopeQuestion, generation: Generation, yes_count: int
) -> dict[str, Any]:
    """`generation.first_logits` has the logits of `yes_count` yes tokens, then of no tokens."""
    yes_logit, no_logit = map(
        np.logaddexp.reduce,
        (generation.first_logits[:yes_count], generation.first_logits[yes_count:]),
    )
    return {
        "question_id": question.question_id,
        "image_id": question.image_id,
        "question": question.text,
        "present": question.present,
        "answer": generation.text,
        "margin": yes_logit - no_logit if generation.first_logits else np.nan,
    }
