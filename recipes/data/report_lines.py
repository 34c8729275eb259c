"""Format the parts of data_report.json as lines for the console.

    Train data: pairs.jsonl
      rows     22 read, 20 kept (prompt/chosen/rejected)
      tokens   1,480 in total, 35% of them trained on; tokens per row: p50 36, p90 41, p99 52, max 52
      dropped  2 rows: the row has an empty answer. See pairs.jsonl, line 4, line 9

The report may have been stored by an earlier release, so entries that not every release wrote are optional.
"""

from typing import Any, TypedDict

from recipes.data.reasons import explain
from trainers.runtime.console import gist

_MAX_LOCATIONS_SHOWN = 3
_MAX_FILES_SHOWN = 10
_LABELS_SHOWN_AT_EACH_END = 3


class CountedRows(TypedDict):
    """The rows that one reason or remark applies to."""

    count: int
    examples: list[str]  # the locations of the first few, such as "train.jsonl, line 3"


RowsByReason = dict[str, CountedRows]


def split_lines(split_name: str, summary: dict[str, Any]) -> list[str]:
    """Return the lines about the train or the eval data. `summary` is that split's entry in data_report.json."""
    lines = [f"{split_name.capitalize()} data: {summary['source']}", _rows_line(summary)]
    if summary["tokens"]:
        lines.append(_tokens_line(summary))
    if summary.get("labels"):
        label_counts = [f"{count:,} {label}" for label, count in summary["labels"].items()]
        lines.append(_line("labels", ", ".join(label_counts)))
    if summary.get("class_labels"):
        lines.append(_class_labels_line(summary["class_labels"]))
    if summary.get("images"):
        lines.append(_images_line(summary["images"]))

    lines += reason_lines("cut", summary["cut"])
    lines += reason_lines("dropped", summary["dropped"])
    if summary.get("split"):
        lines.append(_split_chats_line(summary))
    for part, rows in summary.get("left_out", {}).items():
        lines.append(_line("left out", f"part of {_describe_rows(rows, part)}"))
    lines += reason_lines("adapted", summary.get("adapted", {}))
    lines += [_line("note", note) for note in summary["notes"]]
    return lines


def reason_lines(heading: str, rows_by_reason: RowsByReason) -> list[str]:
    """Return a line for each reason, such as "  dropped  1 row: the row has an empty answer. See a.jsonl, line 4"."""
    return [_line(heading, _describe_rows(rows, explain(reason))) for reason, rows in rows_by_reason.items()]


def unread_files_line(files: list[str], reason: str) -> str:
    """Return the line that names files which are in the data's folder, but were not read for this reason."""
    names = ", ".join(files[:_MAX_FILES_SHOWN])
    if len(files) > _MAX_FILES_SHOWN:
        names += f" and {len(files) - _MAX_FILES_SHOWN:,} more"
    return _line("not read", f"{names}: {reason}")


def shared_prompts_line(count: int) -> str:
    """Return the warning that `count` of the eval prompts are trained on too."""
    prompts = "1 eval prompt is" if count == 1 else f"{count:,} eval prompts are"
    return _line("warning", f"{prompts} in the train data too, so the eval metrics will be too optimistic")


def _line(heading: str, text: str) -> str:
    """Return an indented line of the report, with the heading padded so that all lines' texts are aligned."""
    return f"  {heading:8} {text}"


def _rows_line(summary: dict[str, Any]) -> str:
    """Return the line that says how many of a split's rows were read and kept, and which columns they have."""
    read = "read so far" if summary.get("partial") else "read"
    text = f"{summary['rows_read']:,} {read}, {summary['rows_kept']:,} kept"
    if summary["examples"] != summary["rows_kept"]:  # Documents are joined into blocks, and chats may be split.
        text += f", giving {summary['examples']:,} examples"
    return _line("rows", f"{text} ({', '.join(summary['shapes'])})")


def _tokens_line(summary: dict[str, Any]) -> str:
    """Return the line with a split's number of tokens, the share that is trained on, and its rows' lengths."""
    if summary["trained_token_share"]:
        total = f"{summary['tokens']:,} in total, {summary['trained_token_share']:.0%} of them trained on"
    else:  # The rows are only prompts, and the model writes the answers.
        total = f"{summary['tokens']:,} in prompts"
    lengths = ", ".join(f"{name} {length:,}" for name, length in summary["length_percentiles"].items())
    return _line("tokens", f"{total}; tokens per row: {lengths}")


def _class_labels_line(rows_by_label: dict[str, int]) -> str:
    """Return the line with a classifier's commonest and rarest labels. A misspelt label shows among the rarest."""
    labels = sorted(rows_by_label, key=lambda label: (-rows_by_label[label], label))
    shown = [f"{gist(label)} ({_count_of(rows_by_label[label], 'row')})" for label in labels]
    if len(shown) > 2 * _LABELS_SHOWN_AT_EACH_END + 1:
        shown = [*shown[:_LABELS_SHOWN_AT_EACH_END], "...", *shown[-_LABELS_SHOWN_AT_EACH_END:]]
    return _line("labels", f"{len(labels):,} in all: {', '.join(shown)}")


def _images_line(images: dict[str, int]) -> str:
    """Return the line that says how many images a split has, and how many tokens each one takes."""
    text = f"{images['count']:,} in {_count_of(images['rows'], 'row')}"
    if images["tokens"]:
        text += f", with {images['tokens'] / images['count']:,.0f} tokens per image on average"
    return _line("images", text)


def _split_chats_line(summary: dict[str, Any]) -> str:
    """Return the line that says how many chats were split into several sequences, and how many tokens that adds."""
    chats = _count_of(summary["split"]["chats"], "chat")
    extra_tokens = summary["split"]["extra_tokens"]
    growth = summary["tokens"] / (summary["tokens"] - extra_tokens)
    return _line(
        "split",
        f"{chats} into several sequences, because this chat template changes earlier turns. That costs "
        f"{extra_tokens:,} tokens more ({growth:.1f} times as many in total). Pass --split_chats false to keep each "
        "chat in one sequence",
    )


def _describe_rows(rows: CountedRows, remark: str) -> str:
    """Return text such as "7 rows: REMARK. See train.jsonl, line 2, line 5, line 6, ..."."""
    first, *others = rows["examples"][:_MAX_LOCATIONS_SHOWN]
    first_file, _, _ = first.rpartition(", ")
    locations = [first, *(location.removeprefix(f"{first_file}, ") for location in others)]
    if rows["count"] > _MAX_LOCATIONS_SHOWN:
        locations.append("...")
    return f"{_count_of(rows['count'], 'row')}: {remark}. See {', '.join(locations)}"


def _count_of(count: int, noun: str) -> str:
    """Return text such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
