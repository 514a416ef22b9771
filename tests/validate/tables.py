"""Reads the CSV tables of published results, which the user supplies."""

import csv
import io
from pathlib import Path

Row = dict[str, str]


class TableError(Exception):
    """A table is missing, or lacks something."""


def read_table(path: Path, *columns: str) -> list[Row]:
    """Reads a CSV file, also as a spreadsheet saves it: with a byte-order mark, semicolons, tabs or decimal commas."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TableError(f"cannot read {path}: {error}") from None
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = [
        {key.strip().lower(): (value or "").strip().replace(",", ".") for key, value in row.items() if key}
        for row in csv.DictReader(io.StringIO(text), delimiter=delimiter)
        if any(row.values())
    ]
    missing = [column for column in columns if not rows or column not in rows[0]]
    if missing:
        raise TableError(f"{path} needs rows with the columns {', '.join(missing)}")
    return rows


def number(row: Row, column: str) -> float:
    try:
        return float(row[column])
    except ValueError:
        raise TableError(
            f'{column} is "{row[column]}", which is no number, in the row {",".join(row.values())}'
        ) from None
