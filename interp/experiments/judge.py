"""SSL's LLaVA-Bench protocol: a judge model scores two answers about one image.

The paper randomizes the order of the answers. Here each item's repeats alternate from a random
initial order, so an even number of repeats cancels the judge's position bias exactly. Unlike the
paper's prompt, the default prompt includes the question.
"""

import random
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from interp.data.images import load_image, normalize_images
from interp.data.records import read_records
from interp.engine.requests import Generation
from interp.experiments.judge_replies import CRITERIA, parse_scores
from interp.metrics.evaluation import compute_mean_changes
from interp.runs.replies import get_stored_reply
from interp.utils.storage import PathLike
from interp.utils.validation import validate_integer

Judge = Callable[[Image.Image, str], str]
"""Maps an image and a prompt to a reply. If it has a `name` attribute, its replies are cached."""

JUDGE_PROMPT = """Two assistants answered the same question about this photo. Score both answers.

Accuracy, from 1 to 10: how free the answer is of hallucination, meaning objects that are not in \
the photo, and wrong counts, positions or colours.
Detailedness, from 1 to 10: how much relevant detail it gives. Hallucinated detail does not count.

The order of the answers is arbitrary, and must not affect your scores.

[Question]
{question}

[Assistant 1]
{first}

[Assistant 2]
{second}

Reply in exactly this form, with Assistant 1's score first:
Accuracy: <score> <score>
Reason: <why>
Detailedness: <score> <score>
Reason: <why>"""


@dataclass(frozen=True, eq=False)
class Verdict:
    """The mean scores and the judge's replies that `judge_answers` returns."""

    table: pd.DataFrame
    """One row per condition: its mean scores, and their paired change with a 95% interval."""
    replies: pd.DataFrame
    """One row per item and repeat. Scores are NaN where no reply could be parsed."""

    def __repr__(self) -> str:
        return self.table.round(2).to_string(index=False)


def load_llava_bench(folder: PathLike) -> tuple[list[Path], list[str]]:
    """Load the images and questions of LLaVA-Bench.

    Args:
        folder: The directory that contains `questions.jsonl` and `images/`.

    Returns:
        The image path and the text of each question, as two lists.

    Raises:
        FileNotFoundError: `questions.jsonl` does not exist.
        ValueError: The file is malformed, or a record lacks `image` or `text`.
    """
    root = Path(folder).expanduser()
    records = read_records(root / "questions.jsonl")
    image_paths = [root / "images" / Path(record.get_text("image")).name for record in records]
    return image_paths, [record.get_text("text") for record in records]


def judge_answers(
    baseline: Sequence[Generation],
    other: Sequence[Generation],
    judge: Judge,
    *,
    name: str = "other",
    repeats: int = 4,
    retries: int = 2,
    seed: int = 0,
    template: str = JUDGE_PROMPT,
    threads: int = 4,
    cache_dir: PathLike | None = None,
) -> Verdict:
    """Score two runs of `generate` on the same images and prompts with a judge model.

    Args:
        baseline: The baseline's generations.
        other: The generations to compare with them, in the same order.
        judge: An `OpenAIJudge`, or any function from an image and a prompt to a reply.
        name: The name of `other` in the table.
        repeats: The number of judgements per item. The order of the answers alternates.
        retries: The number of additional requests after a reply with no parsable scores. The
            judgement is then dropped, and counted in `dropped`.
        seed: The seed of each item's initial order.
        template: The judge's prompt, with `{first}`, `{second}` and optionally `{question}`.
        threads: The number of concurrent requests.
        cache_dir: The cache directory, for the replies of a judge that has a `name` attribute.

    Returns:
        The mean scores, their paired changes, and every reply.

    Raises:
        ValueError: The runs are empty or do not match, `template` lacks a placeholder, a count is
            out of range, or no reply has scores.
        ConnectionError: The endpoint of an `OpenAIJudge` fails.
    """
    if not baseline or [(x.image, x.prompt) for x in baseline] != [
        (x.image, x.prompt) for x in other
    ]:
        raise ValueError(
            "baseline and other must be non-empty, with the same images and prompts in the same "
            "order."
        )
    if "{first}" not in template or "{second}" not in template:
        raise ValueError("template must contain {first} and {second}, for the two answers.")
    attempts = range(1 + validate_integer("retries", retries))
    normalize_images(generation.image for generation in baseline)

    def judge_item(item_index: int, repeat_index: int) -> dict[str, object]:
        swapped = (random.Random(f"{seed} {item_index}").randrange(2) + repeat_index) % 2 == 1
        order = -1 if swapped else 1
        first, second = [baseline[item_index].text, other[item_index].text][::order]
        placeholders = {
            "question": str(baseline[item_index].prompt),
            "first": first,
            "second": second,
        }
        prompt = re.sub(
            r"\{(question|first|second)\}", lambda match: placeholders[match[1]], template
        )
        image = load_image(baseline[item_index].image)  # type: ignore[arg-type]
        for attempt in attempts:
            reply = get_stored_reply(judge, image, prompt, (repeat_index, attempt), cache_dir)
            if scores := parse_scores(reply):
                break
        record = {"item": item_index, "repeat": repeat_index, "swapped": swapped, "reply": reply}
        for criterion, pair in zip(CRITERIA, scores or [(np.nan, np.nan)] * 2, strict=True):
            record[f"baseline_{criterion}"], record[criterion] = list(pair)[::order]
        return record

    jobs = [
        (item_index, repeat_index)
        for item_index in range(len(baseline))
        for repeat_index in range(validate_integer("repeats", repeats, low=1))
    ]
    with ThreadPoolExecutor(validate_integer("threads", threads, low=1)) as executor:
        replies = pd.DataFrame(executor.map(judge_item, *zip(*jobs, strict=True)))
    return Verdict(_build_table(replies, name), replies)


def _build_table(replies: pd.DataFrame, name: str) -> pd.DataFrame:
    items = replies.drop(columns="reply").dropna().groupby("item").mean()
    if items.empty:
        raise ValueError(
            f"No reply of the judge gave scores. The last was: {replies['reply'].iloc[-1][:300]!r}"
        )
    rows: list[dict[str, object]] = [{"condition": "baseline"}, {"condition": name}]
    for criterion in CRITERIA:
        baseline_scores, other_scores = items[f"baseline_{criterion}"], items[criterion]
        rows[0][criterion], rows[1][criterion] = baseline_scores.mean(), other_scores.mean()
        rows[1] |= compute_mean_changes(criterion, [baseline_scores, other_scores], items.index)[1]
    return pd.DataFrame(rows).assign(n=len(items), dropped=int(replies["accuracy"].isna().sum()))
