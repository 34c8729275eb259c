"""`--map FILE.py:FUNCTION`: the user's own function, which turns each row into one row, several, or none.

    def convert(row):
        if row["status"] != "closed":
            return None
        return {"question": row["ticket"]["text"], "answer": row["reply"]}

It runs on the rows as the files give them, so every command and every later step sees only its results.
"""

import inspect
import json
import shlex
import traceback
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from recipes.config.code import described, load_function
from recipes.config.code_identity import code_hashes, imports_hash
from recipes.config.values import PythonValue
from recipes.data.read.cells import cell_problem
from recipes.data.read.options import MAX_DEPTH, TOO_DEEP, fields_or_bad_row
from recipes.data.reasons import LEFT_OUT_BY_MAP
from recipes.data.types import BadRow, Columns, Dropped, Row
from trainers.runtime.errors import Refusal, Stopped

_PART = ", part "  # Several rows from one row have locations such as "a.jsonl, line 3, part 2".
_ROWS_MAPPED_TWICE = 20
_MAX_COLUMNS_NAMED = 20
_HASH_LENGTH = 12


class RowMap:
    """The function that --map names."""

    def __init__(self, name: str) -> None:
        """Run the function's file. So `name` must come from the user, and never from what a model's folder holds."""
        self.name = name
        self.function = load_function(name, "--map")

    @classmethod
    def named(cls, name: str | None) -> "RowMap | None":
        """Return the function for a value of --map, or None if that is unset or ""."""
        return cls(name) if name else None

    @cached_property
    def source_hash(self) -> str:
        """A hash of the function's file and of the user's modules that it imports. Their paths don't count."""
        is_from_python = isinstance(self.name, PythonValue)
        function_name = getattr(self.function, "__name__", "")
        hashes = [function_name, *code_hashes(self.function, self.name, is_from_python), imports_hash(self.function)]
        return xxhash.xxh3_128_hexdigest(json.dumps(hashes).encode())[:_HASH_LENGTH]

    def apply(self, rows: Iterable[Row], is_table: bool = False) -> Iterator[Row]:
        """Yield the function's rows for each row. If it gives none, yield one whose `fields` are a `Dropped`.

        `is_table` says that a cell may hold a spreadsheet's error in place of a value.
        """
        for index, row in enumerate(rows):
            if not isinstance(row.fields, dict):
                yield row
                continue
            results = self._results(row.fields)
            if index < _ROWS_MAPPED_TWICE:
                self._refuse_if_not_repeatable(row.location, results, self._results(row.fields))
            if is_table:
                results = [_unless_it_has_error_cell(result, row.fields) for result in results]

            if not results:
                yield row._replace(fields=Dropped(LEFT_OUT_BY_MAP))
            for number, result in enumerate(results, 1):
                location = f"{row.location}{_PART}{number}" if len(results) > 1 else row.location
                yield Row(location, result, row.folder)

    def apply_one_to_one(self, row: Row) -> Row:
        """Return the function's row for one row, for a caller that must give exactly one result for each."""
        if not isinstance(row.fields, dict):
            return row
        results = self._results(row.fields)
        if len(results) > 1:
            return row._replace(fields=BadRow(f"--map made {len(results)} rows of it, but only one can be answered"))
        return row._replace(fields=results[0] if results else Dropped(LEFT_OUT_BY_MAP))

    def _results(self, columns: Columns) -> list[Columns | BadRow]:
        """Return the rows that the function makes of a copy of this one. If it fails, return one `BadRow`."""
        try:
            returned = self.function(_as_plain_data(columns))
            if inspect.isgenerator(returned):
                returned = list(returned)
        except Stopped:  # a signal
            raise
        except (Exception, SystemExit) as error:
            return [self._failure(error, columns)]

        if returned is None:
            return []
        return [_as_row(item) for item in (returned if isinstance(returned, list | tuple) else [returned])]

    def _failure(self, error: BaseException, columns: Columns) -> BadRow:
        """Return the error for a row on which the function has raised an exception, with the line of its code."""
        _, *frames = traceback.extract_tb(error.__traceback__)  # The first frame is this module's.
        own_frames = [frame for frame in frames if frame.filename == frames[0].filename]
        where = f" in {Path(own_frames[-1].filename).name}, line {own_frames[-1].lineno}" if own_frames else ""
        names = ", ".join(list(columns)[:_MAX_COLUMNS_NAMED])
        return BadRow(
            f"the --map function raised {described(error)}{where}. The row's columns are: {names}. Correct the "
            "function, or have it return None for such rows"
        )

    def _refuse_if_not_repeatable(self, location: str, first: list, second: list) -> None:
        if repr(first) != repr(second):
            raise Refusal(
                f"{location}: the function of --map {shlex.quote(self.name)} gave two different results for this "
                "row. The data is read several times, to hold out rows and to resume, so the result must depend on "
                "the row alone. Keep no state between calls, and seed any random choice with the row, as in "
                "random.Random(str(row))."
            )


def location_before_map(location: str) -> str:
    """Return the location of the file's row from which --map has made the row at `location`."""
    before, separator, number = location.rpartition(_PART)
    return before if separator and number.isdecimal() else location


def is_left_out_by_map(row: Row) -> bool:
    return isinstance(row.fields, Dropped)


def _as_row(returned: object) -> Columns | BadRow:
    if not isinstance(returned, Mapping):
        return BadRow(
            f"the --map function returned a {type(returned).__name__}. Have it return a dict, a list of dicts, or None"
        )
    try:
        return fields_or_bad_row(_as_plain_data(returned))
    except BadRow as problem:
        return BadRow(str(problem))


def _as_plain_data(value: Any, depth: int = 0) -> Any:
    """Return a deep copy of a value that has only the types that a data file can give."""
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if depth > MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): _as_plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_data(item, depth + 1) for item in value]

    from recipes.data.read.objects import to_json_value  # It imports pandas and `datasets`.

    return _as_plain_data(to_json_value(value), depth + 1)


def _unless_it_has_error_cell(result: Columns | BadRow, source: Columns) -> Columns | BadRow:
    """Return a `BadRow` if the function has put a cell such as #N/A into its row, and otherwise that row."""
    if isinstance(result, BadRow):
        return result
    for name, value in source.items():
        problem = cell_problem(value) if isinstance(value, str) else None
        if not problem:
            continue
        # A column that is only passed on under its own name may never be used.
        new_values = [item for key, item in result.items() if key != name]
        if json.dumps(value)[1:-1] in json.dumps(new_values, default=str):
            return BadRow(f"field {name} {problem}")
    return result
