"""Decide which rows --write_clean leaves out of its copy: unusable rows, exact duplicates, and the causes of leaks."""

from collections import Counter, defaultdict
from typing import Any

from recipes.audits.repeats import exact_text, train_rows_that_leak
from recipes.audits.rows import DUPLICATE, IN_TRAIN, UNUSABLE, Finding, Row
from recipes.toolkit import DataArguments, DataCopy, gist, read_rows, size_to_hold_out, table
from trainers import Refusal

LEAK = "leak"  # The reason for removing a train row that gives an eval row away.
_LABELLED_BAD = "labelled bad"  # sft drops such a row, but it is good data for kto.
_HELD_OUT_ANEW = (
    "Training on the copy chooses its held-out rows anew, so a few may again be close to a train row. To rule that "
    "out, keep the eval rows in a file of their own."
)
_FEW_ROWS = 10  # So few unusable rows are no sign of a missing flag, however small the data is.


def write_clean_copy(
    copy: DataCopy, rows: list[Row], findings: list[Finding], settings: dict[str, Any]
) -> tuple[dict[str, list[str]], str]:
    """Write the copy. Return the locations of the removed rows by reason, and a summary to print."""
    is_held_out = bool(size_to_hold_out(settings))
    copied_rows = [row for row in rows if is_held_out or row.listed.split == "train"]
    unusable = _unusable_rows(copied_rows)
    _refuse_many_unusable_rows(unusable, len(copied_rows), settings)

    reasons = {row.listed.location: UNUSABLE for row in unusable}
    reasons |= {row.listed.location: DUPLICATE for row in _duplicates(copied_rows)}
    if any(finding.problem == IN_TRAIN for finding in findings):
        repeats = {id(row) for row in copied_rows if row.listed.location in reasons}
        remaining = [row for row in rows if not row.listed.problem and id(row) not in repeats]
        reasons |= {row.listed.location: LEAK for row in train_rows_that_leak(remaining)}

    removed = _removed_input_rows(copied_rows, reasons)
    row_count = copy.write(without=set(removed))
    by_reason = {
        reason: [location for location in removed if removed[location] == reason]
        for reason in (UNUSABLE, DUPLICATE, LEAK)
    }
    kept_rows = {id(row) for row in copied_rows if row.listed.source_location not in removed}
    still_there = Counter(finding.problem for finding in findings if id(finding.row) in kept_rows)
    del still_there[IN_TRAIN]  # The row is held out, and it is the train rows like it that were removed.
    summary = _summary(f"{copy.path} has {row_count:,} rows.", by_reason, still_there)
    if is_held_out and by_reason[LEAK]:
        summary += f"\n{_HELD_OUT_ANEW}"
    return by_reason, summary


def _unusable_rows(rows: list[Row]) -> list[Row]:
    """Return the rows with a problem, except for those that are good data for another recipe."""
    usual_columns = {name for row in rows if not row.listed.problem for name in row.listed.columns}
    rows_by_columns = defaultdict(list)
    for row in rows:
        if row.listed.problem and row.listed.problem != _LABELLED_BAD:
            rows_by_columns[frozenset(row.listed.columns)].append(row)

    unusable = []
    for columns, group in rows_by_columns.items():
        may_be_another_kind = not columns <= usual_columns  # A row that only lacks a column is of no other kind.
        unusable += _unusable_on_their_own(group) if may_be_another_kind else group
    return unusable


def _unusable_on_their_own(rows: list[Row]) -> list[Row]:
    """Return the rows that are no training data even apart from the others. Pairs among chats, for example, are."""
    try:
        _, listed_rows = read_rows(dataset_name=[row.listed.columns for row in rows])
        reread_rows = [Row.from_listed(listed) for listed in listed_rows]
    except Refusal:
        return rows
    return [row for row, reread in zip(rows, reread_rows, strict=True) if not reread.answers]


def _refuse_many_unusable_rows(unusable: list[Row], row_count: int, settings: dict[str, Any]) -> None:
    """Raise `Refusal` if so many rows are unusable that training would stop too. A missing flag is the usual cause."""
    unusable = [row for row in unusable if not row.listed.is_dropped_on_purpose]
    allowed_fraction = settings.get("max_dropped_fraction", DataArguments.max_dropped_fraction)
    if len(unusable) > max(allowed_fraction * row_count, _FEW_ROWS):
        first = unusable[0].listed
        raise Refusal(
            f"--write_clean would remove {len(unusable):,} of {row_count:,} rows as unusable, such as {first.location} "
            f"({gist(first.problem, 300)}). Give the audit the data flags that you train with, such as --columns. If "
            "the rows really are unusable, pass --max_dropped_fraction 1."
        )


def _duplicates(rows: list[Row]) -> list[Row]:
    """Return the usable rows that are the same as an earlier one."""
    seen = set()
    duplicates = []
    for row in rows:
        if row.listed.problem:
            continue
        # If no answer was recognised, any other column may be one. Removing the row could then remove a label.
        key = (exact_text(row.listed.row), "" if row.answers else exact_text(row.listed.columns))
        if key in seen:
            duplicates.append(row)
        seen.add(key)
    return duplicates


def _removed_input_rows(rows: list[Row], reasons: dict[str, str]) -> dict[str, str]:
    """Return the reason for removing each row of the input.

    One from which --map has made several rows goes if any of them leaks, or if none of them is needed.
    """
    needed = {row.listed.source_location for row in rows if row.listed.location not in reasons}
    unneeded_rows = (row.listed for row in rows if row.listed.source_location not in needed)
    removed = {listed.source_location: reasons[listed.location] for listed in unneeded_rows}
    return removed | {row.listed.source_location: LEAK for row in rows if reasons.get(row.listed.location) == LEAK}


def _summary(opening: str, removed: dict[str, list[str]], still_there: Counter) -> str:
    """Return the text that says how many rows were removed for each reason, and which problems the copy still has."""
    lines = [f"\n{opening} These were left out:"]
    lines.append(table([[reason, f"{len(locations):,}"] for reason, locations in removed.items()]))
    if still_there:
        lines.append("These are still in it, for you to decide:")
        lines.append(table([[problem, f"{count:,}"] for problem, count in still_there.items()]))
    return "\n".join(lines)
