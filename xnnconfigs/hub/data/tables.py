"""Finds the text in a CSV, JSON or JSONL file, and leaves out its ids, labels and roles."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from statistics import mean, multimode
from typing import Any

from xnnconfigs.core.errors import InputError, printable

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_SEPARATORS = ",;\t|"
_TEXT = ("text", "content", "messages", "conversations", "sentence", "value")
_NO_TEXT = ("id", "idx", "index", "label", "labels", "role", "from", "url", "date", "lang", "")
_LETTERS_OF_A_WORD = 2  # In a script that has no spaces.
_FIRST_UNSPACED = "\u0e00"  # Thai, and after it Chinese and Japanese.
_SNIFFED_ROWS = 200

Record = dict[str, Any]


def texts_in(path: Path, contents: str, columns: Sequence[str] = ()) -> list[str]:
    """Returns one text for each row. `columns` are those that the user has chosen."""
    is_json = "json" in path.suffix.lower()
    rows = _json_rows(path, contents) if is_json else _csv_rows(contents, columns)
    return list(_texts(path, rows, columns))


def _json_rows(path: Path, contents: str) -> list[Any]:
    """Either suffix may hold one document, or one on each line."""
    with suppress(json.JSONDecodeError):
        return _rows_of(json.loads(contents))
    rows = []
    for number, line in enumerate(contents.split("\n"), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} of {path} is no JSON: {error.msg}") from error
    return rows


def _rows_of(document: Any) -> list[Any]:
    """A document may wrap its rows, as in {"version": 1, "data": [...]}."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    lists = [each for each in document.values() if isinstance(each, list)]
    is_wrapper = len(lists) == 1 and not any(name.lower() in _TEXT for name in document)
    return lists[0] if is_wrapper else [document]


def _csv_rows(contents: str, columns: Sequence[str]) -> list[Any]:
    known = {*_TEXT, *_NO_TEXT, *(name.lower() for name in columns if not name.isdecimal())} - {""}
    rows = max((_split(contents, separator) for separator in _SEPARATORS), key=_regular_width)
    is_one_column = len(rows) and len(rows[0]) == 1 and rows[0][0].strip().lower() in known
    if is_one_column or (width := _regular_width(rows)) < 2:  # Its commas belong to the text.
        rows, width = _split(contents, "\0"), 1
    # A spreadsheet may have titles above the table.
    table = list(
        dropwhile(lambda row: len(row) < width or sum(map(bool, row)) < min(width, 2), rows)
    )
    rows = table or rows
    if not rows:
        return []
    first = [cell.strip() for cell in rows[0]]
    is_named = any(cell.lower() in known for cell in first)
    has_header = is_named or not any(_is_prose([cell]) or cell.isdecimal() for cell in first)
    names = first if has_header else [str(number) for number in range(1, len(first) + 1)]
    return [dict(zip(names, row, strict=False)) for row in rows if row != rows[0] or not has_header]


def _split(contents: str, separator: str) -> list[list[str]]:
    quote = "'" if _quotes(contents, separator, "'") > _quotes(contents, separator, '"') else '"'
    earlier_limit = csv.field_size_limit(max(len(contents), 1))
    try:
        lines = io.StringIO(contents)
        rows = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
        return [row for row in rows if any(row)]
    finally:
        csv.field_size_limit(earlier_limit)


def _quotes(contents: str, separator: str, mark: str) -> int:
    """Counts the cells that seem to stand between these marks."""
    cells = f"\n{contents}\n".replace("\n", separator)
    return min(cells.count(separator + mark), cells.count(mark + separator))


def _regular_width(rows: list[list[str]]) -> int:
    """Returns the number of columns if most rows agree on it, and else 0."""
    widths = [len(row) for row in rows[:_SNIFFED_ROWS]]
    usual = max(multimode(widths), default=0)
    return usual if 2 * widths.count(usual) > len(widths) else 0


def _texts(path: Path, rows: Sequence[Any], columns: Sequence[str] = ()) -> Iterator[str]:
    records = [_by_lower_case(row) for row in rows if isinstance(row, dict)]
    chosen = _text_columns(path, records, columns) if records else []
    for row in rows:
        if isinstance(row, str):
            yield row
        elif isinstance(row, list):
            yield from _texts(path, row)
        elif isinstance(row, dict):
            cells = _by_lower_case(row)
            is_other_kind = not columns and not any(name in cells for name in chosen)
            names = [name for name in _TEXT if name in cells][:1] if is_other_kind else chosen
            yield from _texts(path, [cells.get(name) for name in names])


def _by_lower_case(row: Record) -> Record:
    return {name.strip().lower(): cell for name, cell in row.items()}


def _text_columns(path: Path, records: Sequence[Record], columns: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name for record in records for name in record))
    if columns:
        chosen = [name.strip().lower() for name in columns]
        if lacking := [name for name in chosen if name not in names]:
            problem = f"{path} has no column {lacking[0]!r}. Its columns are {', '.join(names)}."
            raise InputError(printable(problem))
        return chosen
    if usual := [name for name in _TEXT if name in names and _strings(records, name)]:
        return usual[:1]
    candidates = [name for name in names if name not in _NO_TEXT and _strings(records, name)]
    choices = [name for name in candidates if _is_prose(_strings(records, name))] or candidates
    if len(choices) > 1:
        raise InputError(
            printable(
                f"{path} has text in several columns: {', '.join(choices)}. Name the ones to "
                f"read after a colon, as in {path}:{choices[0]} or {path}:{','.join(choices[:2])}."
            )
        )
    return choices


def _strings(records: Sequence[Record], name: str) -> list[str]:
    """Returns a column's cells that hold letters. A nested cell counts as its JSON."""
    cells = (record.get(name) for record in records)
    texts = (
        x if isinstance(x, str) else json.dumps(x)
        for x in cells
        if isinstance(x, str | list | dict)
    )
    return [text for text in texts if any(map(str.isalpha, text))]


def _is_prose(cells: Sequence[str]) -> bool:
    """Labels repeat, and ids are single words."""

    def words(cell: str) -> float:
        return max(
            len(cell.split()),
            sum(letter >= _FIRST_UNSPACED for letter in cell) / _LETTERS_OF_A_WORD,
        )

    return mean(map(words, cells)) >= 3 and 2 * len(set(cells)) > len(cells)
