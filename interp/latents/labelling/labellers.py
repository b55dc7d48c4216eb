"""Send naming and yes-or-no questions to the loaded model, or to a server."""

import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from interp.data.images import load_image
from interp.engine.requests import Generation
from interp.hooked_vlm.model import HookedVLM
from interp.runs.keys import CacheKeyBuilder
from interp.runs.options import RunOptions
from interp.runs.replies import get_stored_reply
from interp.runs.resume import generate_with_result_cache

MAX_LABEL_TOKENS = 12
_SERVER_THREAD_COUNT = 8


class Question(NamedTuple):
    """A prompt, with an image or None."""

    image: Any
    text: str
    answer_start: str = ""
    """The start of the loaded model's answer, without which a small model repeats the prompt."""


class ModelLabeller:
    """Runs questions in one batch, in which those about one image share its encoding and prefix."""

    def __init__(self, model: HookedVLM, options: RunOptions) -> None:
        self.name = model.cfg.model_name
        self._model, self._key_builder = model, CacheKeyBuilder(model)
        self._options = replace(options, **RunOptions().get_output_settings())

    def generate_answers(self, questions: Sequence[Question]) -> list[str]:
        """Return the greedy answers."""
        return [output.text for output in self._run(questions, max_new_tokens=MAX_LABEL_TOKENS)]

    def score_questions(self, questions: Sequence[Question]) -> list[float]:
        """Return the log-odds of "yes" against "no" as each answer's first word."""
        yes_ids, no_ids = self._model.vocabulary.yes_and_no_ids
        questions = [x._replace(text=f"{x.text} Answer yes or no.") for x in questions]
        token_ids = yes_ids + no_ids
        outputs = self._run(questions, max_new_tokens=1, first_logits=token_ids)
        # An answer may begin with whitespace tokens, which `first_logits` skips.
        is_blank = self._model.vocabulary.whitespace_ids.issuperset
        indices = [index for index, output in enumerate(outputs) if is_blank(output.token_ids)]
        repeated = [questions[index] for index in indices]
        longer_outputs = self._run(repeated, max_new_tokens=4, first_logits=token_ids)
        for index, output in zip(indices, longer_outputs, strict=True):
            outputs[index] = output
        logits = (torch.tensor(x.first_logits).split([len(yes_ids), len(no_ids)]) for x in outputs)
        return [float(yes.logsumexp(0) - no.logsumexp(0)) for yes, no in logits]

    def _run(self, questions: Sequence[Question], **settings: Any) -> list[Generation]:
        if not questions:
            return []
        requests = self._model.requests(
            [x.image for x in questions],
            [x.text for x in questions],
            continuation=[x.answer_start for x in questions],
        )
        options = replace(self._options, **settings)
        return generate_with_result_cache(self._key_builder, requests, options)


class ServerLabeller:
    """Calls `function(image, prompt)` on threads. Replies are stored if it has a `name`."""

    def __init__(self, function: Callable[..., str], options: RunOptions) -> None:
        model_name = getattr(function, "model", None)
        self.name = (
            model_name if isinstance(model_name, str) else getattr(function, "__name__", None)
        )
        self._function, self._options = function, options

    def generate_answers(self, questions: Sequence[Question]) -> list[str]:
        """Return the replies."""
        with ThreadPoolExecutor(_SERVER_THREAD_COUNT) as executor:
            replies = executor.map(self._get_reply, questions)  # An error cancels the others.
            is_hidden = not self._options.progress
            return list(tqdm(replies, total=len(questions), disable=is_hidden, delay=2))

    def score_questions(self, questions: Sequence[Question]) -> list[float]:
        """Return the stated probability of "yes", since not every server returns logits."""
        suffix = "Reply only with the probability of yes, as a number from 0 to 100."
        replies = self.generate_answers([x._replace(text=f"{x.text} {suffix}") for x in questions])
        return list(map(parse_probability, replies))

    def _get_reply(self, question: Question) -> str:
        image = None if question.image is None else load_image(question.image)
        if not self._options.store:
            return self._function(image, question.text)
        return get_stored_reply(self._function, image, question.text, 0, self._options.cache_dir)


def parse_probability(reply: str) -> float:
    """Return the reply's only number from 0 to 100, or that of a bare yes or no; otherwise NaN."""
    text = re.sub(r"(/|out of)\s*100\b", "", reply.lower())
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    if not numbers:
        return {"yes": 100.0, "no": 0.0}.get("".join(re.findall(r"\w+", text)[:1]), math.nan)
    return float(numbers[0]) if len(numbers) == 1 and 0 <= float(numbers[0]) <= 100 else math.nan
