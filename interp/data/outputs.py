"""Read a file of model outputs, and determine which field of each record is the output."""

import re

from interp.data.records import OUTPUT_FIELDS, Record, read_records
from interp.data.tables import normalize_field_name
from interp.utils.storage import PathLike

FIELD_OPTION = "field= (--field on the command line)"
_SUPERSEDED_FIELDS = {
    "prediction": "answer",  # VLMEvalKit's `answer` is the ground truth.
    "raw_pred": "pred_ans",  # CODE's `pred_ans` is `raw_pred` after parsing.
}
_PROMPT = re.compile(
    r"\s*(<image>\s*)?(is there .*\?|(please )?(help me )?(describe|provide|generate|write) )", re.I
)


def read_outputs(path: PathLike, field: str | None, *column_names: str) -> list[tuple[Record, str]]:
    """Return each record with the model's output, from `field` or the only candidate field.

    If `text` holds a prompt in every record, it is not a candidate, and is renamed to `question`.

    Raises:
        ValueError: The file mixes conditions, or a record has no candidate or several that differ.
    """
    field = field and normalize_field_name(field)
    records = read_records(path, [*column_names, *filter(None, [field])])
    if any(record.has_field("raw_pred") for record in records):
        # CODE writes its settings on the first line and its scores on the last.
        records = [record for record in records if record.has_field("raw_pred", "image_id")]
    conditions = {str(record.fields.get("condition")) for record in records}
    if len(conditions) > 1:
        raise ValueError(
            f"{path} mixes several conditions: {sorted(conditions)}. Save one condition per file."
        )
    if field != "text" and all(_PROMPT.match(str(x.fields.get("text"))) for x in records):
        for record in records:
            record.fields.setdefault("question", record.fields.pop("text"))
        if not field and not records[0].has_field(*OUTPUT_FIELDS):
            raise ValueError(
                f"{path} holds the questions or prompts in text, and no model output. Pass the "
                f"model's output file, or name the output field with {FIELD_OPTION}."
            )
    return [(record, record.get_text(field or _select_field(record))) for record in records]


def _select_field(record: Record) -> str:
    superseded = [old for new, old in _SUPERSEDED_FIELDS.items() if record.has_field(new)]
    names = [name for name in OUTPUT_FIELDS if name in record.fields and name not in superseded]
    if not names:
        raise ValueError(
            f"{record.location}: no caption or text field, or other known output field, among "
            f"{', '.join(record.fields)[:200]}. Name the output field with {FIELD_OPTION}."
        )
    if any(record.fields[name] != record.fields[names[0]] for name in names):
        values = " and ".join(f"{name} ({record.fields[name]!r:.40})" for name in names)
        raise ValueError(
            f"{record.location}: {values} could each be the model's output. "
            f"Select one with {FIELD_OPTION}."
        )
    return names[0]
