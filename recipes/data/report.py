"""Count what became of every row."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from recipes.data.formats.base import Format
from recipes.data.types import BadRow, Example
from trainers.runtime.errors import Refusal

BAD_ROW = "bad row"
TOO_LONG_WITH_IMAGES = "too long with their images"
_EXAMPLES = 5
_MOST_LABELS, _MOST_NUMBERS, _LONGEST_LABEL = 500, 30, 100


def is_label_set(answers: Counter) -> bool:
    """Few short texts, each in two rows on average. Many different numbers are results."""
    most = _MOST_NUMBERS if all(answer.strip(" -.").isdigit() for answer in answers) else _MOST_LABELS
    return 2 <= len(answers) <= min(most, answers.total() / 2) and max(map(len, answers)) <= _LONGEST_LABEL


@dataclass
class RowCounts:
    read: int = 0
    kept: int = 0
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    dropped: dict[str, dict[str, Any]] = field(default_factory=dict)
    cut: dict[str, dict[str, Any]] = field(default_factory=dict)
    shapes: Counter = field(default_factory=Counter)
    prompt_formats: Counter = field(default_factory=Counter)
    lengths: Counter = field(default_factory=Counter)
    labels: Counter = field(default_factory=Counter)
    notes: set[str] = field(default_factory=set)
    first_bad_row: str = ""
    left_out: dict[str, dict[str, Any]] = field(default_factory=dict)
    adapted: dict[str, dict[str, Any]] = field(default_factory=dict)
    with_tools: int = 0
    with_images: int = 0
    images: int = 0
    image_tokens: int = 0
    split_chats: int = 0
    repeated_tokens: int = 0
    served_with: Counter = field(default_factory=Counter)
    shared_system_prompt: str | None = None  # empty once two rows differ in it
    answers: Counter | None = field(default_factory=Counter)  # until they are too many or too long to be labels

    @property
    def answer_labels(self) -> list[str] | None:
        return sorted(self.answers) if self.answers and is_label_set(self.answers) else None

    @property
    def prompt_format(self) -> str:
        """That of most rows."""
        return max(self.prompt_formats, key=self.prompt_formats.__getitem__, default="plain")

    @property
    def thinking_kwargs(self) -> dict[str, Any]:
        """The template arguments that were picked for most rows."""
        return json.loads(max(self.served_with, key=self.served_with.__getitem__, default="{}"))

    def add(self, example: Example, format: Format, skip_bad_rows: bool = False) -> None:
        location, problem = example.location, example.problem
        is_bad = isinstance(problem, BadRow)
        if is_bad and not skip_bad_rows:
            raise Refusal(f"{location}: {problem}. To leave such rows out, pass --skip_bad_rows.")
        if is_bad and not self.first_bad_row:
            self.first_bad_row = f"{location}: {problem}."
        self.read += 1
        if problem:
            _count(self.dropped, BAD_ROW if is_bad else str(problem), location)
        else:
            self.keep(example, format)

    def keep(self, example: Example, format: Format) -> None:
        self.kept += 1
        self.with_tools += example.has_tools
        self.with_images += bool(example.images)
        self.images += len(example.images)
        self.image_tokens += sum(example.image_tokens)
        self.shapes[example.shape] += 1
        self.prompt_formats[example.prompt_format] += 1
        self.lengths[example.length] += 1
        self.served_with[json.dumps(example.served_with)] += 1
        self.shared_system_prompt = example.system if self.shared_system_prompt in (None, example.system) else ""
        if self.answers is not None:
            is_answered = format.has_prompts and example.prompt and not (example.is_tokenised or example.choices)
            answer = (example.replies() or [""])[-1] if is_answered and example.answers else example.reference
            self.answers[answer] += 1
            if not 0 < len(answer) <= _LONGEST_LABEL or len(self.answers) > _MOST_LABELS:
                self.answers = None
        if example.cut:
            _count(self.cut, example.cut, example.location)
        for counted, sentences in ((self.left_out, example.left_out), (self.adapted, example.adapted)):
            for sentence in sorted(sentences):
                _count(counted, sentence, example.location)
        repeated = sum(len(record.get("input_ids", ())) for record in example.records[:-1])
        if repeated:
            self.split_chats += 1
            self.repeated_tokens += repeated
        for record in example.records:
            for sequence in format.sequences(record):
                self.tokens += len(sequence.labels)
                self.trained_tokens += len(sequence.labels) - sequence.labels.count(-100)
                if "label" in record:
                    self.labels[sequence.name] += 1

    def check(self, format: Format, max_dropped_fraction: float) -> None:
        split, lost = "train" if format.is_train else "eval", self.read - self.kept
        if self.kept:
            lost -= sum(entry["count"] for reason, entry in self.dropped.items() if reason in format.intended_drops)
        if not self.read:
            raise Refusal(f"The {split} data has no rows. Check the file, the split and --eval_fraction.")
        if self.kept and lost <= max_dropped_fraction * self.read:
            return
        reason = max(self.dropped, key=lambda name: self.dropped[name]["count"])
        remedies = {BAD_ROW: f"The first is {self.first_bad_row} Correct them", "too long": "Raise --max_length"}
        remedies[TOO_LONG_WITH_IMAGES] = "Raise --max_length, or give an image fewer tokens with --processor_kwargs"
        if not getattr(format, "cut_long_rows", True):
            remedies["too long"] += " if the model has room, or pass --cut_long_rows"
        usual = "Change them, or that setting" if "--" in reason else "Correct them"
        remedy = (remedies | format.intended_drops).get(reason, usual)
        if self.kept:
            remedy += f". To do without them, pass --max_dropped_fraction {math.ceil(100 * lost / self.read) / 100:g}"
        reasons = "\n".join(_reason_lines("dropped", self.dropped))
        raise Refusal(f"{lost:,} of {self.read:,} {split} rows would be dropped:\n{reasons}\n{remedy}.")

    def summary(self, source: str, format: Format, is_partial: bool = False) -> dict[str, Any]:
        """The split's entry in data_report.json."""
        lengths = sorted(self.lengths)
        seen = list(accumulate(self.lengths[length] for length in lengths))
        shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} if lengths else {}
        advice = format.advice(self.labels) if format.is_train else []
        if is_partial:
            advice = [f"judged by these first rows alone, {note}" for note in advice]
        extras = {"labels": dict(sorted(self.labels.items())), "left_out": self.left_out, "adapted": self.adapted}
        if self.images:
            extras["images"] = {"rows": self.with_images, "count": self.images, "tokens": self.image_tokens}
        if self.split_chats:
            extras["split"] = {"chats": self.split_chats, "extra_tokens": self.repeated_tokens}
        return {
            "source": source,
            "rows_read": self.read,
            "rows_kept": self.kept,
            "examples": self.examples,
            "shapes": dict(self.shapes),
            "prompt_format": self.prompt_format,
            "cut": self.cut,
            "dropped": self.dropped,
            "length_percentiles": {
                name: next(length for length, rows in zip(lengths, seen, strict=True) if rows >= share * seen[-1])
                for name, share in shares.items()
            },
            "tokens": self.tokens,
            "trained_token_share": self.trained_tokens / max(self.tokens, 1),
            "notes": [*sorted(self.notes), *advice],
            **{name: entries for name, entries in extras.items() if entries},
        }

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"notes": sorted(self.notes), "lengths": list(self.lengths.items())}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RowCounts":
        counters = {
            name: Counter(dict(stored.get(name, ())))
            for name in ("shapes", "prompt_formats", "lengths", "labels", "served_with")
        }
        values: dict[str, Any] = stored | counters | {"notes": set(stored["notes"])}
        values["answers"] = None if stored.get("answers") is None else Counter(stored["answers"])
        return cls(**values)


def describe(report: dict[str, Any]) -> str:
    """data_report.json for the console."""
    lines = []
    for split in ("train", "eval"):
        entry = report.get(split)
        if not entry:
            continue
        lengths = ", ".join(f"{name} {length:,}" for name, length in entry["length_percentiles"].items())
        blocks = f", giving {entry['examples']:,} examples" if entry["examples"] != entry["rows_kept"] else ""
        shapes = ", ".join(entry["shapes"])
        read = "read so far" if entry.get("partial") else "read"
        labels = ", ".join(f"{count:,} {label}" for label, count in entry.get("labels", {}).items())
        trained = f", {entry['trained_token_share']:.0%} trained" if entry["trained_token_share"] else " in prompts"
        lines += [
            f"{split.capitalize()} data: {entry['source']}",
            f"  rows     {entry['rows_read']:,} {read}, {entry['rows_kept']:,} kept{blocks} ({shapes})",
            *([f"  tokens   {entry['tokens']:,}{trained}; a row has {lengths}"] if entry["tokens"] else []),
            *([f"  labels   {labels}"] if labels else []),
            *_image_lines(entry.get("images")),
            *_reason_lines("cut", entry["cut"]),
            *_reason_lines("dropped", entry["dropped"]),
            *_split_lines(entry),
            *_remark_lines("left out", entry.get("left_out", {})),
            *_remark_lines("adapted", entry.get("adapted", {})),
            *(f"  note     {note}" for note in entry["notes"]),
        ]
    for reason, files in report.get("unused_files", {}).items():
        more = f" and {len(files) - 10:,} more" if len(files) > 10 else ""
        lines.append(f"  not read {', '.join(files[:10])}{more}: {reason}")
    shared = report.get("shared_prompts")
    if shared:
        lines.append(f"  warning  {shared:,} eval prompts are in the train data too: eval metrics will be optimistic")
    return "\n".join(lines)


def _count(reasons: dict[str, dict[str, Any]], reason: str, location: str) -> None:
    entry = reasons.setdefault(reason, {"count": 0, "examples": []})
    entry["count"] += 1
    if len(entry["examples"]) < _EXAMPLES:
        entry["examples"].append(location)


def _image_lines(images: dict[str, int] | None) -> list[str]:
    if not images:
        return []
    size = f", of {images['tokens'] / images['count']:,.0f} tokens on average" if images["tokens"] else ""
    return [f"  images   {images['count']:,} in {images['rows']:,} rows{size}"]


def _split_lines(entry: dict[str, Any]) -> list[str]:
    split = entry.get("split")
    if not split:
        return []
    factor = entry["tokens"] / (entry["tokens"] - split["extra_tokens"])
    return [
        f"  split    {split['chats']:,} chats, as a server would send their earlier turns rewritten. That costs "
        f"{split['extra_tokens']:,} tokens ({factor:.1f} times as many in all); --split_chats false keeps chats whole"
    ]


def _remark_lines(label: str, remarks: dict[str, dict[str, Any]]) -> list[str]:
    return [f"  {label:8} in {rows['count']:,} rows ({_locations(rows)}), {text}" for text, rows in remarks.items()]


def _reason_lines(label: str, reasons: dict[str, dict[str, Any]]) -> list[str]:
    return [f"  {label:8} {rows['count']:,} {reason}: {_locations(rows)}" for reason, rows in reasons.items()]


def _locations(rows: dict[str, Any]) -> str:
    first, *others = rows["examples"][:3]
    file = first.rpartition(", ")[0] + ", "
    locations = [first, *(location.removeprefix(file) for location in others)]
    return ", ".join([*locations, "..."] if rows["count"] > 3 else locations)
