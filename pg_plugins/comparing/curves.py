"""Learning curves from a run's CSV files, also after a spreadsheet has saved them again."""

import csv
import math
import re
from pathlib import Path

import numpy as np


def read_curve(path: Path, columns: tuple[str, str, str]) -> np.ndarray:
    """Rows of steps, seconds and return, from the columns with those names, in order of steps.

    A number that the file lacks is NaN. With no file, there are no rows.
    """
    if not path.exists():
        return np.empty((0, 3))
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for top, line in enumerate(lines):  # There may be a title above the header.
        for delimiter in ",;\t":
            header = [
                cell.strip(" \"'").lower().replace(" ", "_") for cell in line.split(delimiter)
            ]
            if columns[0] in header:
                return _rows(path, lines, top, delimiter, [_index(header, x) for x in columns])
    raise ValueError(f"{path} has no column {columns[0]!r}. It must be CSV, saved as UTF-8")


def _index(header: list[str], name: str) -> int | None:
    return header.index(name) if name in header else None


def _rows(
    path: Path, lines: list[str], top: int, delimiter: str, places: list[int | None]
) -> np.ndarray:
    reader = csv.reader(lines[top + 1 :], delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            texts = [dict(enumerate(cells)).get(place, "").strip() for place in places]  # type: ignore[arg-type]
            if texts[0]:
                numbers = (_number(text, delimiter) for text in texts[1:])
                rows.append([_steps(texts[0], delimiter), *numbers])
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {top + 1 + reader.line_num}: {error}") from error
    return np.reshape(sorted(rows), (-1, 3))


def _number(text: str, delimiter: str) -> float:
    """Spreadsheets that write decimal commas put semicolons between the cells."""
    try:
        return float((text.replace(",", ".") if delimiter == ";" else text) or math.nan)
    except ValueError:
        raise ValueError(f"{text!r:.40} is not a plain number, such as 1234.5") from None


def _steps(text: str, delimiter: str) -> float:
    steps = _number(text, delimiter)
    if steps % 1 or re.fullmatch(r"\d{1,3}[.,]\d{3}", text):  # 2.000 may well mean 2000.
        raise ValueError(f"{text!r:.40} is not a whole number of steps, such as 2048")
    return steps
