"""Read a file of answers to POPE's questions, split it into subsets, and score it."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from interp.data.outputs import FIELD_OPTION, read_outputs
from interp.data.pope import (
    LABEL_FIELDS,
    SUBSET_OPTION,
    SUBSETS,
    PopeQuestion,
    get_subset_names,
    parse_label,
)
from interp.data.pope_join import (
    AnswerRecord,
    JoinError,
    join_answers,
    normalize_prompt,
    validate_duplicate,
)
from interp.data.records import IMAGE_FIELDS, OUTPUT_FIELDS, PROMPT_FIELDS, Record
from interp.data.tables import normalize_field_name
from interp.metrics.pope import RATE_NAMES, pope
from interp.utils.storage import PathLike

# LLaVA's question file adds 10,000,000 times this index to each subset's question ids.
_LLAVA_SUBSETS = {0: "adversarial", 1: "random", 2: "popular"}
_LLAVA_ID_OFFSET = 10_000_000
_YES_OR_NO = re.compile(r"\W*(yes|no)\b", re.I)
_RESTART_WINDOW = 12
"""The first two images' prompts. If they recur in order, the file contains a second run."""

AnswerGroups = dict[str, list[AnswerRecord]]


def read_answers(
    path: PathLike,
    questions: Sequence[PopeQuestion],
    *,
    subset: str | None = None,
    field: str | None = None,
) -> list[str]:
    """Read a model's answers, and join them to `questions`.

    Records join by `question_id`, else by image and prompt, else by order. Any prompt or image in
    a record must be its question's. Answers to other questions are skipped, with a warning.

    Args:
        path: A JSON, JSON Lines, CSV, TSV or XLSX file.
        questions: One subset's questions.
        subset: The subset to read from a file of several. By default, the one that matches.
        field: The field that holds the model's output. Required only if it is unusual or ambiguous.

    Returns:
        The answer to each question.

    Raises:
        ValueError: The file is malformed, the output field or the subset is ambiguous, or an answer
            is missing, does not match its question, or conflicts with another.
    """
    return _join_subset(path, _read_groups(path, field), questions, subset)[0]


def score_answers(
    path: PathLike,
    questions: Mapping[str, Sequence[PopeQuestion]] | None = None,
    *,
    subset: str | None = None,
    field: str | None = None,
    normalize: bool = True,
) -> dict[str, dict[str, float]]:
    """Score a file of answers to one or several of POPE's subsets.

    Args:
        path: As in `read_answers`.
        questions: The questions by subset, as from `read_subsets`. By default the labels are those
            in the answer file.
        subset: The only subset to score.
        field: As in `read_answers`.
        normalize: As in `pope`.

    Returns:
        For each subset, the scores of `pope` and `unscored`, the number of answers to other
        questions. With several subsets, also "mean": their mean rates and total counts.

    Raises:
        ValueError: As in `read_answers`, or `questions` is None and the file has no labels.
    """
    groups, scores = _read_groups(path, field), {}
    if questions is None:
        for name in _select_subsets(list(groups), subset):
            answers = _remove_duplicates(path, groups[name])
            labels = [_get_label(answer, field) for answer in answers]
            texts = [answer.text for answer in answers]
            scores[name] = {**pope(labels, texts, normalize=normalize), "unscored": 0}
    else:
        names = _select_subsets(list(questions), subset)
        if len(names) > len(groups):
            raise ValueError(
                f"{path} has answers to {len(groups)} of the subsets {names}. "
                f"Select one with {SUBSET_OPTION}."
            )
        for name in names:
            texts, unscored_count = _join_subset(path, groups, questions[name], subset or name)
            labels = [question.present for question in questions[name]]
            scores[name] = {**pope(labels, texts, normalize=normalize), "unscored": unscored_count}
    if len(scores) > 1:
        rows = list(scores.values())
        scores["mean"] = {
            name: (fmean if name in RATE_NAMES else sum)(row[name] for row in rows)
            for name in rows[0]
        }
    return scores


def _read_groups(path: PathLike, field: str | None) -> AnswerGroups:
    """Group the answers by subset. A subset whose name is unknown has a placeholder name."""
    answers = [_parse_record(record, text) for record, text in read_outputs(path, field)]
    if not field:
        _validate_output_field(path, answers)
    offsets = [_get_id_offset(answer.record) for answer in answers]
    is_llava_file = len(set(offsets)) > 1
    block_indices = _get_block_indices(answers)
    groups: AnswerGroups = defaultdict(list)
    for answer, offset, block_index in zip(answers, offsets, block_indices, strict=True):
        default_name = f"subset {block_index + 1}"
        if is_llava_file:
            default_name = _LLAVA_SUBSETS.get(offset, f"subset {offset + 1}")
        for name in get_subset_names(answer.record) or [default_name]:
            groups[name].append(answer)
    return dict(groups)


def _parse_record(record: Record, text: str) -> AnswerRecord:
    has_id = record.has_field("question_id")
    return AnswerRecord(
        record,
        text,
        question_id=record.get_integer("question_id") % _LLAVA_ID_OFFSET if has_id else None,
        image_id=record.get_image_id() if record.has_field(*IMAGE_FIELDS) else None,
        prompt=record.get_text(*PROMPT_FIELDS) if record.has_field(*PROMPT_FIELDS) else None,
    )


def _get_id_offset(record: Record) -> int:
    has_id = record.has_field("question_id")
    return record.get_integer("question_id") // _LLAVA_ID_OFFSET if has_id else 0


def _get_block_indices(answers: Sequence[AnswerRecord]) -> list[int]:
    """Return, per answer, how many documents with a lower `doc_id` have the same `question_id`.

    lmms-eval concatenates the subsets, each with ids from 1, and may log no category.
    """
    if not all(x.record.has_field("doc_id") and x.question_id is not None for x in answers):
        return [0] * len(answers)
    keys = [(answer.record.get_integer("doc_id"), answer.question_id) for answer in answers]
    counts: Counter[int | None] = Counter()
    block_indices = {}
    for doc_id, question_id in sorted(set(keys)):
        block_indices[doc_id, question_id] = counts[question_id]
        counts[question_id] += 1
    return [block_indices[key] for key in keys]


def _validate_output_field(path: PathLike, answers: Sequence[AnswerRecord]) -> None:
    """Raise ValueError if the detected field holds a dataset's labels or echoes the prompts."""
    if all(_is_dataset_row(answer) for answer in answers):
        raise ValueError(
            f"{path} holds the questions, with the ground truth in answer, and no other output "
            f"field. Pass the model's answers, or name the output field with {FIELD_OPTION}."
        )
    if all(
        _YES_OR_NO.fullmatch(str(x.record.fields.get("answer"))) for x in answers
    ) and not answers[0].record.has_field("prediction"):
        counts = Counter(
            name
            for answer in answers
            for name, value in answer.record.fields.items()
            if name not in LABEL_FIELDS + OUTPUT_FIELDS and _YES_OR_NO.match(str(value))
        )
        if names := [name for name, count in counts.items() if count > len(answers) / 2]:
            raise ValueError(
                f"{path}: answer and {names[0]} could each be the model's output. "
                f"Select one with {FIELD_OPTION}."
            )
    if all(x.prompt and normalize_prompt(x.prompt) in normalize_prompt(x.text) for x in answers):
        raise ValueError(
            f"Every output in {path} contains its prompt, as in {answers[0].text!r:.120}. Save "
            f"only the generated text, or name the output field with {FIELD_OPTION}."
        )


def _is_dataset_row(answer: AnswerRecord) -> bool:
    """Return whether the record has the schema of the hub's or VLMEvalKit's POPE dataset."""
    fields = answer.record.fields
    dataset_fields = {"id", "index", "question_id", "question", "answer", "category", *IMAGE_FIELDS}
    return (
        dataset_fields >= fields.keys() >= {"question", "answer"}
        and answer.record.has_field("category", "image_source")
        and answer.text.lower() in ("yes", "no")
    )


def _select_subsets(names: list[str], subset: str | None) -> list[str]:
    if subset is None or (len(names) == 1 and names[0] not in SUBSETS):
        return names
    if subset not in names:
        raise ValueError(f"subset must be one of {names}, got {subset!r}.")
    return [subset]


def _join_subset(
    path: PathLike, groups: AnswerGroups, questions: Sequence[PopeQuestion], subset: str | None
) -> tuple[list[str], int]:
    """Join the group named `subset`, or else the only group that matches `questions`."""
    if not questions:
        raise ValueError("questions is empty. Pass the result of read_questions.")
    names = list(groups)
    if subset in groups or (subset in SUBSETS and set(names) <= set(SUBSETS)):
        names = _select_subsets(names, subset)
    matches, errors = {}, []
    for name in names:
        try:
            matches[name] = join_answers(groups[name], questions)
        except JoinError as error:
            errors.append(str(error) if len(names) == 1 else f"[{name}] {error}")
    if not matches:
        if groups[names[0]][0].record.has_field(*LABEL_FIELDS, "prediction"):
            errors.append("To use the file's own labels, omit --questions, or call score_answers.")
        raise ValueError(f"{path} does not match the questions. {' '.join(errors)}")
    texts, unscored_count = next(iter(matches.values()))
    if any(other_texts != texts for other_texts, _ in matches.values()):
        raise ValueError(
            f"The questions match each of {list(matches)} in {path}. "
            f"Select one with {SUBSET_OPTION}."
        )
    if unscored_count:
        warnings.warn(
            f"{path}: {unscored_count} of {len(texts) + unscored_count} answers are unscored, "
            "because their questions are not among those given.",
            stacklevel=3,
        )
    return texts, unscored_count


def _remove_duplicates(path: PathLike, answers: Sequence[AnswerRecord]) -> list[AnswerRecord]:
    """Return one answer per question, in the absence of a question file."""
    unique_answers: dict[object, AnswerRecord] = {}
    unidentified_prompts = []
    for answer in answers:
        row_ids = tuple(map(answer.record.fields.get, ("index", "doc_id")))
        key: object
        if answer.question_id is not None:
            key = ("question_id", answer.question_id)
        elif answer.image_id is not None and answer.prompt:
            key = ("image", answer.image_id, answer.prompt)
        elif row_ids != (None, None):
            key = ("row", *row_ids)
        else:
            unidentified_prompts.append(answer.prompt)
            key = ("line", len(unidentified_prompts))
        first = unique_answers.setdefault(key, answer)
        if (first.prompt, first.image_id) != (answer.prompt, answer.image_id):
            raise ValueError(
                f"{answer.record.location} has the id of {first.record.location}, but another "
                "question. Save one subset per file, or name the subsets in a category field."
            )
        validate_duplicate(first, answer)
    window = unidentified_prompts[: min(_RESTART_WINDOW, len(unidentified_prompts) // 2)]
    if len(set(window)) > 1 and any(
        unidentified_prompts[start : start + len(window)] == window
        for start in range(1, len(unidentified_prompts))
    ):
        raise ValueError(
            f"{path} repeats its first {len(window)} questions and has no ids, so it may contain "
            "several runs. Pass the questions (--questions on the command line)."
        )
    return list(unique_answers.values())


def _get_label(answer: AnswerRecord, field: str | None) -> bool:
    """Return the record's own label. `answer` is a label only if the output is another field."""
    record = answer.record
    has_other_output = (
        normalize_field_name(field) != "answer" if field else record.has_field("prediction")
    )
    if not (record.has_field(*LABEL_FIELDS) or (has_other_output and record.has_field("answer"))):
        raise ValueError(
            f"{record.location} has no label. Pass the questions (--questions on the command line)."
        )
    return parse_label(record)
