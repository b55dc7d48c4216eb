"""Join one subset's answer records to POPE's questions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from interp.data.pope import PopeQuestion
from interp.data.records import Record


@dataclass(frozen=True)
class AnswerRecord:
    """A model's answer, and the identifiers of its question that the record has."""

    record: Record
    text: str
    question_id: int | None
    image_id: int | None
    prompt: str | None

    def matches_question(self, question: PopeQuestion) -> bool:
        """Return whether the image and the prompt, where present, are those of `question`."""
        return self.image_id in (None, question.image_id) and (
            self.prompt is None or normalize_prompt(question.text) in normalize_prompt(self.prompt)
        )


class JoinError(ValueError):
    """The answers are not those of the questions."""


def normalize_prompt(text: str) -> str:
    """Normalize letter case, whitespace, and a typo in POPE's files from before October 2023."""
    return " ".join(text.lower().replace("imange", "image").split())


def join_answers(
    answers: Sequence[AnswerRecord], questions: Sequence[PopeQuestion]
) -> tuple[list[str], int]:
    """Return the answer to each question, and the number of answers to other questions.

    Records join by `question_id`, else by image and prompt, else by order.

    Raises:
        JoinError: An answer is missing, or its prompt or image is not its question's.
        ValueError: A question has two different answers.
    """
    if all(answer.question_id is not None for answer in answers):
        pairs = _pair_by_id(answers, questions)
    elif all(answer.image_id is not None and answer.prompt for answer in answers):
        pairs = _pair_by_image(answers, questions)
    else:
        pairs = _pair_by_order(answers, questions)
    joined: dict[PopeQuestion, AnswerRecord] = {}
    unscored_keys = set()
    for answer, (question, key) in zip(answers, pairs, strict=True):
        if question is None:
            unscored_keys.add(key)
        elif not answer.matches_question(question):
            image = "" if answer.image_id is None else f" on image {answer.image_id}"
            raise JoinError(
                f"{answer.record.location} answers {answer.prompt or 'a question'!r}{image}, but "
                f"question {question.question_id} is {question.text!r} on image "
                f"{question.image_id}. Use the subset and edition of the questions that were asked."
            )
        else:
            validate_duplicate(joined.setdefault(question, answer), answer)
    if missing_ids := [question.question_id for question in questions if question not in joined]:
        raise JoinError(
            f"There is no answer to {len(missing_ids)} of {len(questions)} questions, such as "
            f"question_id {missing_ids[0]}. Finish the run, or pass only the questions that were "
            "asked."
        )
    return [joined[question].text for question in questions], len(unscored_keys)


def validate_duplicate(first: AnswerRecord, second: AnswerRecord) -> None:
    """Raise ValueError if two records for the same question have different answers."""
    if first.text != second.text:
        raise ValueError(
            f"{second.record.location} answers a question twice: {second.text!r:.40}, after "
            f"{first.text!r:.40} in {first.record.location}. Keep one run's answers per file."
        )


# Each function yields, per answer, its question or None, and a key that identifies that question.
Pairs = Iterator[tuple[PopeQuestion | None, object]]


def _pair_by_id(answers: Sequence[AnswerRecord], questions: Sequence[PopeQuestion]) -> Pairs:
    questions_by_id: dict[int | None, PopeQuestion] = {x.question_id: x for x in questions}
    has_gaps = _has_id_gaps(questions)
    for answer in answers:
        question = questions_by_id.get(answer.record.get_integer("question_id"))
        question = question or questions_by_id.get(answer.question_id)
        if question is None and answer.prompt is None and not has_gaps:
            # The random subset has 2,910 questions in one edition and 3,000 others in the next.
            raise JoinError(
                f"{answer.record.location} answers question_id {answer.question_id}, which is not "
                "among the questions, and has no prompt to verify the edition against. Use the "
                "edition of the questions that were asked."
            )
        yield question, answer.question_id


def _pair_by_image(answers: Sequence[AnswerRecord], questions: Sequence[PopeQuestion]) -> Pairs:
    questions_by_image: dict[int | None, list[PopeQuestion]] = {}
    for question in questions:
        questions_by_image.setdefault(question.image_id, []).append(question)
    for answer in answers:
        candidates = questions_by_image.get(answer.image_id, [])
        yield (
            next(filter(answer.matches_question, candidates), None),
            (answer.image_id, answer.prompt),
        )


def _pair_by_order(answers: Sequence[AnswerRecord], questions: Sequence[PopeQuestion]) -> Pairs:
    # RePOPE deletes questions and keeps the ids, which are line numbers in POPE's files.
    use_ids = len(answers) > len(questions) and _has_id_gaps(questions)
    questions_by_line = {
        question.question_id if use_ids else line_number: question
        for line_number, question in enumerate(questions, 1)
    }
    last_line_number, line_number = max(questions_by_line), 0
    for answer in answers:
        if answer.prompt is None:
            raise ValueError(
                f"{answer.record.location}: no question_id field, and no question or prompt field "
                "to verify the order against. Add one of them."
            )
        line_number += 1
        question = questions_by_line.get(line_number)
        is_continuation = (
            answer.matches_question(question) if question else line_number <= last_line_number
        )
        if not is_continuation and 1 in questions_by_line and answer.matches_question(questions[0]):
            line_number = 1  # A restarted script appended to the file.
        yield questions_by_line.get(line_number), line_number


def _has_id_gaps(questions: Sequence[PopeQuestion]) -> bool:
    return max(question.question_id for question in questions) > len(questions)
