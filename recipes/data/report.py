"""Count what became of every row."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from recipes.data.rows import BadRow, Encoded
from trainers.runtime.errors import Refusal

FORMAT_VERSION = 1
BAD_ROW = "bad row"
_EXAMPLES = 5
_REMEDIES = {
    "too long": "Raise --max_length",
    "too short": "Lower --min_train_seq_length or --min_eval_seq_length",
}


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
    notes: set[str] = field(default_factory=set)
    first_bad_row: str = ""

    @property
    def prompt_format(self) -> str:
        """That of most rows."""
        return max(self.prompt_formats, key=self.prompt_formats.__getitem__, default="plain")

    def keep(self, location: str, shape: str, outcome: Encoded, prompt_format: str = "plain") -> None:
        self.read += 1
        self.kept += 1
        self.shapes[shape] += 1
        self.prompt_formats[prompt_format] += 1
        self.lengths[outcome.length] += 1
        if outcome.cut:
            _count(self.cut, outcome.cut, location)
        record = outcome.record
        if "labels" in record:
            self.tokens += len(record["labels"])
            self.trained_tokens += len(record["labels"]) - record["labels"].count(-100)
        else:
            answers = len(record["chosen_ids"]) + len(record["rejected_ids"])
            self.tokens += 2 * len(record["prompt_ids"]) + answers
            self.trained_tokens += answers

    def drop(self, location: str, reason: str) -> None:
        self.read += 1
        _count(self.dropped, reason, location)

    def bad(self, location: str, error: BadRow, skip: bool) -> None:
        if not skip:
            raise Refusal(f"{location}: {error}. To leave such rows out, pass --skip_bad_rows.")
        self.first_bad_row = self.first_bad_row or f"{location}: {error}."
        self.drop(location, BAD_ROW)

    def check(self, split: str, max_dropped_fraction: float) -> None:
        # Rows below a minimum length are left out on purpose.
        lost = self.read - self.kept - self.dropped.get("too short", {"count": 0})["count"] * bool(self.kept)
        if not self.read:
            raise Refusal(f"The {split} data has no rows. Check the file, the split and --eval_fraction.")
        if self.kept and lost <= max_dropped_fraction * self.read:
            return
        reason = max(self.dropped, key=lambda name: self.dropped[name]["count"])
        remedy = (
            f"The first is {self.first_bad_row} Correct them"
            if reason == BAD_ROW
            else _REMEDIES.get(reason, "Correct them")
        )
        allow = f", or allow it with --max_dropped_fraction {-(-100 * lost // self.read) / 100:g}" if self.kept else ""
        reasons = "\n".join(_reason_lines("dropped", self.dropped))
        raise Refusal(f"{lost:,} of {self.read:,} {split} rows would be dropped:\n{reasons}\n{remedy}{allow}.")

    def summary(self) -> dict[str, Any]:
        """The split's entry in data_report.json."""
        lengths = sorted(self.lengths)
        seen = list(accumulate(self.lengths[length] for length in lengths))
        shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} if lengths else {}
        return {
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
            "notes": sorted(self.notes),
        }

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"notes": sorted(self.notes), "lengths": list(self.lengths.items())}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RowCounts":
        counters = {name: Counter(dict(stored[name])) for name in ("shapes", "prompt_formats", "lengths")}
        values: dict[str, Any] = stored | counters | {"notes": set(stored["notes"])}
        return cls(**values)


def describe(report: dict[str, Any]) -> str:
    """data_report.json for the console."""
    lines = []
    for split in ("train", "eval"):
        if not (entry := report.get(split)):
            continue
        lengths = ", ".join(f"{name} {length:,}" for name, length in entry["length_percentiles"].items())
        blocks = f", giving {entry['examples']:,} examples" if entry["examples"] != entry["rows_kept"] else ""
        lines += [
            f"{split.capitalize()} data: {entry['source']}",
            f"  rows     {entry['rows_read']:,} read{' so far' * entry.get('partial', False)}, "
            f"{entry['rows_kept']:,} kept{blocks} ({', '.join(entry['shapes'])})",
            f"  tokens   {entry['tokens']:,}, {entry['trained_token_share']:.0%} trained; a row has {lengths}",
            *_reason_lines("cut", entry["cut"]),
            *_reason_lines("dropped", entry["dropped"]),
            *(f"  note     {note}" for note in entry["notes"]),
        ]
    if shared := report.get("shared_prompts"):
        lines.append(f"  warning  {shared:,} eval prompts are in the train data too, so eval figures will flatter")
    return "\n".join(lines)


def _count(reasons: dict[str, dict[str, Any]], reason: str, location: str) -> None:
    entry = reasons.setdefault(reason, {"count": 0, "examples": []})
    entry["count"] += 1
    if len(entry["examples"]) < _EXAMPLES:
        entry["examples"].append(location)


def _reason_lines(label: str, reasons: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for reason, entry in reasons.items():
        first, *others = entry["examples"][:3]
        file = first.rpartition(", ")[0] + ", "
        locations = ", ".join([first, *(location.removeprefix(file) for location in others)])
        lines.append(f"  {label:8} {entry['count']:,} {reason}: {locations}{', ...' * (entry['count'] > 3)}")
    return lines
