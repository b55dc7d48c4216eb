"""Read CSV, TSV and XLSX tables, and write CSV and TSV with spreadsheet formulas escaped."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from interp.data.json_files import read_text
from interp.utils.storage import PathLike, validate_file_extension, write_atomically

SUFFIXES = (".csv", ".tsv", ".xlsx")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_FORMULA = re.compile(r"'*\s*[=+\-@]")
"""A cell that matches is written with a leading apostrophe, which `read_rows` removes."""

NumberedRows = list[tuple[int, list[str]]]


def normalize_field_name(name: str) -> str:
    """Return `name` in snake case, so that "Image ID" and "image_id" are the same field."""
    return "_".join(name.lower().replace("-", " ").split())


def read_rows(path: PathLike, column_names: Collection[str]) -> list[dict[str, str]]:
    """Read the rows below the header, keyed by normalized column name.

    The header is the row with the most of `column_names`. Titles and Excel's `sep=` line above
    it, blank rows and repetitions of it are skipped.

    Raises:
        ValueError: The file is malformed, has no data row, or a row does not match the header.
    """
    is_workbook = Path(path).suffix.lower() == ".xlsx"
    rows = (_read_workbook if is_workbook else _read_delimited)(path, column_names)
    header_index = _find_header(rows, column_names)
    if len(rows) < header_index + 2:
        raise ValueError(f"{path} has no rows. It needs a header and at least one row below it.")
    header_cells = rows[header_index][1]
    header = list(map(normalize_field_name, header_cells))
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {duplicates[0]!r}. Remove one.")
    for line_number, cells in rows[:header_index]:
        if sum(map(bool, cells)) > 1 and cells[0].strip().isdecimal():
            raise ValueError(f"{path}, line {line_number}: data precedes the header. Move it down.")
    records = []
    for line_number, cells in rows[header_index + 1 :]:
        # pandas writes its index as an unnamed first column, so only later columns need a name.
        has_unnamed_cell = any(
            cell.strip() for name, cell in zip(header[1:], cells[1:], strict=False) if not name
        )
        if len(cells) != len(header) or has_unnamed_cell:
            raise ValueError(
                f"{path}, line {line_number}: its {len(cells)} cells do not match the header "
                f"{str(header_cells)[:120]}. Name every column, and quote any text that contains "
                "the delimiter."
            )
        if cells != header_cells:
            records.append(dict(zip(header, map(_unescape_formula, cells), strict=True)))
    return records


def write_rows(rows: Iterable[Mapping[str, Any]], path: PathLike) -> Path:
    """Write rows with identical keys as TSV if `path` ends in .tsv, and otherwise as CSV.

    None and NaN become empty cells.

    Raises:
        ValueError: The extension of `path` denotes another format.
    """
    is_tsv = Path(path).suffix.lower() == ".tsv"
    rows, buffer = list(rows), io.StringIO()
    writer = csv.writer(buffer, delimiter="\t" if is_tsv else ",")
    writer.writerows(map(_format_cell, row) for row in [*rows[:1], *(x.values() for x in rows)])
    return write_atomically(validate_table_path(path), buffer.getvalue().encode("utf-8-sig"))


def validate_table_path(path: PathLike) -> PathLike:
    """Return `path`, or raise ValueError if its extension is of a format other than CSV or TSV."""
    return path if Path(path).suffix.lower() == ".tsv" else validate_file_extension(path, ".csv")


def _read_delimited(path: PathLike, column_names: Collection[str]) -> NumberedRows:
    text = read_text(path)
    first_lines = list(islice(filter(str.strip, io.StringIO(text)), _MAX_TITLE_ROWS + 1))
    delimiter = max(
        _DELIMITERS,
        key=lambda candidate: max(
            (_count_columns(line.split(candidate), column_names) for line in first_lines), default=0
        ),
    )
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    previous_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    finally:
        csv.field_size_limit(previous_limit)


def _read_workbook(path: PathLike, column_names: Collection[str]) -> NumberedRows:
    """Return the rows of the only worksheet that has a header with two of `column_names`."""
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(Path(path).expanduser(), read_only=True, data_only=True)
        with closing(workbook):
            sheets = {sheet.title: _read_worksheet(sheet) for sheet in workbook.worksheets}
    except (BadZipFile, KeyError, SyntaxError) as error:  # XML parsers raise SyntaxError.
        raise ValueError(f"{path} is not a valid XLSX workbook: {error}.") from None
    titles = [
        title
        for title, rows in sheets.items()
        if rows and _count_columns(rows[_find_header(rows, column_names)][1], column_names) > 1
    ]
    if len(titles) > 1:
        raise ValueError(f"{path} has records in the worksheets {titles}. Save one per file.")
    return sheets[titles[0]] if titles else next(filter(None, sheets.values()), [])


def _read_worksheet(sheet: Any) -> NumberedRows:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers record a range that is smaller than the data.
    rows = [["" if x is None else unescape(str(x)) for x in row] for row in sheet.values]
    width = max(map(len, rows), default=0)
    return [
        (row_number, cells + [""] * (width - len(cells)))
        for row_number, cells in enumerate(rows, 1)
        if any(map(str.strip, cells))
    ]


def _find_header(rows: NumberedRows, column_names: Collection[str]) -> int:
    counts = [_count_columns(cells, column_names) for _, cells in rows[: _MAX_TITLE_ROWS + 1]]
    return counts.index(max(counts)) if counts else 0


def _count_columns(cells: Sequence[str], column_names: Collection[str]) -> int:
    """Return how many of `column_names` occur among `cells`."""
    names = {normalize_field_name(cell.strip().strip('"')) for cell in cells}
    return len(names.intersection(column_names))


def _format_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = ", ".join(value) if all(isinstance(x, str) for x in value) else json.dumps(value)
    if isinstance(value, str):
        return "'" * bool(_FORMULA.match(value)) + value
    return None if value != value else value


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
