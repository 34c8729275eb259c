"""The data report, which says how many rows were kept, truncated or dropped, and why.

`RowCounts` counts the rows of one split while they are tokenised. Its `summary` becomes that split's entry in
data_report.json, and `format_data_report` turns the whole report into text for the console.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from recipes.data.formats.base import IGNORED, Format, TruncatingFormat
from recipes.data.label_like import MAX_LABEL_CHARACTERS, MAX_LABELS, looks_like_class_labels
from recipes.data.reasons import BAD_ROW, INTENDED_DROPS, TOO_LONG, TOO_LONG_WITH_IMAGES
from recipes.data.report_lines import RowsByReason, reason_lines, shared_prompts_line, split_lines, unread_files_line
from recipes.data.types import BadRow, Example
from trainers.runtime.errors import Refusal

_LOCATIONS_PER_REASON = 5
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


def format_data_report(report: dict[str, Any]) -> str:
    """Return the content of data_report.json as text for the console."""
    lines = []
    for split_name in ("train", "eval"):
        if report.get(split_name):
            lines += split_lines(split_name, report[split_name])
    for reason, files in report.get("unused_files", {}).items():
        lines.append(unread_files_line(files, reason))
    if report.get("shared_prompts"):
        lines.append(shared_prompts_line(report["shared_prompts"]))
    return "\n".join(lines)


def describe_bad_row(example: Example) -> str:
    """Return a bad row's location and problem as sentences. If its columns could be read, a function can mend them."""
    description = f"{example.location}: {example.problem}."
    has_remedy = "pass --" in str(example.problem) or "--map" in str(example.problem)
    if example.columns and not has_remedy:
        description += " To convert such rows with a function of your own, pass --map FILE.py:FUNCTION."
    return description


@dataclass
class RowCounts:
    """Running statistics of one split's rows. Call `add` for each row.

    The token cache and a stream's checkpoints store these fields by name, so they can't be renamed.
    """

    read: int = 0
    kept: int = 0
    examples: int = 0  # the training examples that the kept rows give. The split counts these itself.
    tokens: int = 0
    trained_tokens: int = 0
    dropped: RowsByReason = field(default_factory=dict)
    cut: RowsByReason = field(default_factory=dict)  # truncated rows
    # The next three count the kept rows by their `Example.shape`, `prompt_format` and `length`.
    shapes: Counter[str] = field(default_factory=Counter)
    prompt_formats: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    labels: Counter[str] = field(default_factory=Counter)  # KTO's records, by whether their answer is good or bad
    notes: set[str] = field(default_factory=set)
    first_bad_row: str = ""  # its location and its problem, for an error message
    # These two count the kept rows by each remark in the `Example` field of the same name.
    left_out: RowsByReason = field(default_factory=dict)
    adapted: RowsByReason = field(default_factory=dict)
    with_tools: int = 0  # the number of kept rows that list or call tools
    with_images: int = 0  # the number of kept rows that have images
    images: int = 0
    image_tokens: int = 0
    split_chats: int = 0  # the number of chats that became several sequences
    repeated_tokens: int = 0  # the tokens that splitting those chats has added
    # The kept rows, by the JSON of the chat template arguments that were chosen automatically for them.
    served_with: Counter[str] = field(default_factory=Counter)
    # The system prompt that all kept rows have. It is None before the first row, and "" once two rows differ.
    shared_system_prompt: str | None = None
    # The tools that all kept rows have. It is None before the first row, and [] once two rows differ.
    shared_tools: list[dict[str, Any]] | None = None
    # The kept rows by their answer. Without --label_column, it becomes None once the answers are too many or too long
    # to be class labels.
    answers: Counter[str] | None = field(default_factory=Counter)
    has_class_labels: bool = False  # The answers come from --label_column.

    @property
    def answer_labels(self) -> list[str] | None:
        """The distinct answers in sorted order if they look like class labels, and otherwise None."""
        if self.answers and looks_like_class_labels(self.answers):
            return sorted(self.answers)
        return None

    @property
    def prompt_format(self) -> str:
        """The most common `Example.prompt_format` among the kept rows."""
        return _most_common(self.prompt_formats, default="plain")

    @property
    def thinking_kwargs(self) -> dict[str, Any]:
        """The chat template arguments that were chosen automatically for most rows, to turn thinking on or off."""
        return json.loads(_most_common(self.served_with, default="{}"))

    # Counting.

    def add(self, example: Example, format: Format, skip_bad_rows: bool = False) -> None:
        """Count a row as kept or dropped. Raise `Refusal` for a bad row, unless `skip_bad_rows` is set."""
        problem = example.problem
        is_bad_row = isinstance(problem, BadRow)
        if is_bad_row and not skip_bad_rows:
            raise Refusal(f"{describe_bad_row(example)} To skip such rows, pass --skip_bad_rows.")
        if is_bad_row and not self.first_bad_row:
            self.first_bad_row = f"{example.location}: {problem}."

        self.read += 1
        if problem:
            reason = BAD_ROW if is_bad_row else str(problem)
            _count_row(self.dropped, reason, example.location)
        else:
            self._add_kept_row(example, format)

    def _add_kept_row(self, example: Example, format: Format) -> None:
        """Add a row that will be used to all the statistics about kept rows."""
        self.kept += 1
        self.shapes[example.shape] += 1
        self.prompt_formats[example.prompt_format] += 1
        self.lengths[example.length] += 1
        self.served_with[json.dumps(example.auto_template_kwargs)] += 1
        self.with_tools += example.has_tools

        images = example.images
        self.with_images += bool(images)
        self.images += len(images)
        self.image_tokens += sum(example.image_tokens)

        if self.shared_system_prompt is None:
            self.shared_system_prompt = example.system
        elif self.shared_system_prompt != example.system:
            self.shared_system_prompt = ""

        tools = example.row.get("tools") or []
        if self.shared_tools is None:
            self.shared_tools = tools
        elif self.shared_tools != tools:
            self.shared_tools = []

        self._count_answer(example, format)
        self._count_changes(example)
        self._count_tokens(example, format)

    def _count_answer(self, example: Example, format: Format) -> None:
        """Count the row's last answer as a possible class label, until it is clear that the answers aren't labels."""
        if self.answers is None:
            return
        has_text_prompt = format.has_prompts and example.prompt and not example.is_tokenised
        if has_text_prompt and example.answers and not example.choices:
            replies = example.replies()
            answer = replies[-1] if replies else ""
        else:
            answer = example.reference

        if example.has_class_label:
            self.has_class_labels = True
            self.answers.update([answer] if answer else [])
            return
        self.answers[answer] += 1
        could_be_label = 0 < len(answer) <= MAX_LABEL_CHARACTERS
        if not could_be_label or len(self.answers) > MAX_LABELS:
            self.answers = None

    def _count_changes(self, example: Example) -> None:
        """Count the row under each way in which it was truncated, lost a part, or was adapted to the chat template."""
        if example.truncation:
            _count_row(self.cut, example.truncation, example.location)
        for remark in sorted(example.left_out):
            _count_row(self.left_out, remark, example.location)
        for remark in sorted(example.adapted):
            _count_row(self.adapted, remark, example.location)

    def _count_tokens(self, example: Example, format: Format) -> None:
        """Add the row's records to the numbers of tokens, of split chats, and of good and bad labels."""
        # The last sequence of a split chat has all of its turns, so the sequences before it count as repetition.
        repeated_tokens = sum(len(record.get("input_ids", ())) for record in example.records[:-1])
        if repeated_tokens:
            self.split_chats += 1
            self.repeated_tokens += repeated_tokens

        for record in example.records:
            for sequence in format.sequences(record):
                self.tokens += len(sequence.labels)
                self.trained_tokens += len(sequence.labels) - sequence.labels.count(IGNORED)
                if "label" in record:
                    self.labels[sequence.name] += 1

    # Checking.

    def check(self, format: Format, max_dropped_fraction: float) -> None:
        """Raise `Refusal` if no row was kept, or if more than `max_dropped_fraction` of the rows were dropped.

        As long as some row is kept, rows that the recipe drops on purpose don't count towards the limit.
        """
        split_name = "train" if format.is_train else "eval"
        if not self.read:
            raise Refusal(
                f"The {split_name} data has no rows. Check that the file and the chosen split aren't empty, and check "
                "--eval_fraction."
            )

        intended_drops = INTENDED_DROPS | format.intended_drops
        lost_rows = self.read - self.kept
        if self.kept:
            lost_rows -= sum(rows["count"] for reason, rows in self.dropped.items() if reason in intended_drops)
            if lost_rows <= max_dropped_fraction * self.read:
                return

        reasons = [reason for reason in self.dropped if reason not in intended_drops] or list(self.dropped)
        most_common_reason = max(reasons, key=lambda reason: self.dropped[reason]["count"])
        advice = f"{intended_drops.get(most_common_reason) or self._how_to_keep_rows(most_common_reason, format)}."
        if self.kept:
            sufficient_fraction = math.ceil(100 * lost_rows / self.read) / 100
            advice += f" To continue without these rows, pass --max_dropped_fraction {sufficient_fraction:g}."
        headline = f"{lost_rows:,} of {self.read:,} {split_name} rows would be dropped:"
        raise Refusal("\n".join([headline, *reason_lines("dropped", self.dropped), advice]))

    def _how_to_keep_rows(self, reason: str, format: Format) -> str:
        """Return advice on keeping the rows that are dropped for this reason, without a final full stop."""
        if reason == BAD_ROW:
            return f"The first bad row is {self.first_bad_row} Correct the bad rows"
        if reason == TOO_LONG_WITH_IMAGES:
            return "Raise --max_length, or give each image fewer tokens with --processor_kwargs"
        if reason == TOO_LONG:
            could_truncate = isinstance(format, TruncatingFormat) and not format.cut_long_rows
            if could_truncate:
                return "Raise --max_length if the model allows it, or pass --cut_long_rows to truncate these rows"
            return "Raise --max_length"
        names_a_flag = "--" in reason
        if names_a_flag:
            return "Change these rows, or the setting that is named above"
        return "Correct these rows in the data"

    # Reporting and storing.

    def summary(self, source: str, format: Format, is_partial: bool = False) -> dict[str, Any]:
        """Return the split's entry in data_report.json. `is_partial` says that only a stream's start has been read."""
        advice = format.advice(self.labels) if format.is_train else []
        if is_partial:
            advice = [f"judging only by the first rows of the stream, {note}" for note in advice]

        summary: dict[str, Any] = {
            "source": source,
            "rows_read": self.read,
            "rows_kept": self.kept,
            "examples": self.examples,
            "shapes": dict(self.shapes),
            "prompt_format": self.prompt_format,
            "cut": self.cut,
            "dropped": self.dropped,
            "length_percentiles": self._length_percentiles(),
            "tokens": self.tokens,
            "trained_token_share": self.trained_tokens / max(self.tokens, 1),
            "notes": [*sorted(self.notes), *advice],
        }
        if self.labels:
            summary["labels"] = dict(sorted(self.labels.items()))
        if self.has_class_labels and self.answers:
            summary["class_labels"] = dict(self.answers.most_common())
        if self.left_out:
            summary["left_out"] = self.left_out
        if self.adapted:
            summary["adapted"] = self.adapted
        if self.images:
            summary["images"] = {"rows": self.with_images, "count": self.images, "tokens": self.image_tokens}
        if self.split_chats:
            summary["split"] = {"chats": self.split_chats, "extra_tokens": self.repeated_tokens}
        return summary

    def _length_percentiles(self) -> dict[str, int]:
        """Return the percentiles of the kept rows' lengths, such as {"p50": 36, ..., "max": 52}, or {} without rows."""
        lengths = sorted(self.lengths)
        rows_up_to_length = list(accumulate(self.lengths[length] for length in lengths))
        total_rows = self.lengths.total()

        percentiles = {}
        for name, share in _PERCENTILES.items():
            for length, rows in zip(lengths, rows_up_to_length, strict=True):
                if rows >= share * total_rows:
                    percentiles[name] = length
                    break
        return percentiles

    def to_json(self) -> dict[str, Any]:
        """Return all fields as JSON values, for the token cache or a checkpoint. `from_json` reads them back."""
        # The lengths are stored as pairs, since JSON would turn integer keys into strings.
        return vars(self) | {"notes": sorted(self.notes), "lengths": list(self.lengths.items())}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RowCounts":
        """Rebuild the counts from the result of `to_json`. A checkpoint of an earlier release may lack some fields."""
        values = dict(stored)
        for name in ("shapes", "prompt_formats", "lengths", "labels", "served_with"):
            values[name] = Counter(dict(stored.get(name, ())))
        values["notes"] = set(stored["notes"])
        values["answers"] = None if stored.get("answers") is None else Counter(stored["answers"])
        return cls(**values)


def _count_row(rows_by_reason: RowsByReason, reason: str, location: str) -> None:
    """Count one more row under `reason`, and keep its location as an example if it is among the first few."""
    rows = rows_by_reason.setdefault(reason, {"count": 0, "examples": []})
    rows["count"] += 1
    if len(rows["examples"]) < _LOCATIONS_PER_REASON:
        rows["examples"].append(location)


def _most_common(counts: Counter[str], default: str) -> str:
    """Return the key with the highest count, or `default` if nothing was counted. A tie goes to the first key."""
    return max(counts, key=lambda key: counts[key], default=default)
