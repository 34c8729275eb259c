"""A sweep's trials: one run for each combination of the grid, in a folder of its own."""

import contextlib
import hashlib
import io
import itertools
import json
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from recipes.run import run
from recipes.toolkit import WrittenFiles, say
from trainers import Diverged, Refusal, RunFailure

_AROUND_DEFAULT = (0.3, 1, 3, 10)  # small models and short runs do best above it
_OF_SCORING = re.compile(r"max_new_tokens|num_generations_eval|judge_(model|rubric)")
_REFERENCE = "reference_log_probs"


@dataclass
class Trial:
    recipe: Any
    values: dict[str, Any]  # of the grid
    settings: dict[str, Any]  # all that its run is given
    plan: dict[str, Any]  # what its dry run returned
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def outcome(self) -> dict[str, Any]:
        """Its `status`, which is finished, diverged or failed, with any `error`. Nothing before it has ended."""
        return _read_outcome(self.folder)

    @property
    def measured(self) -> str:
        """What decides its score beside its weights. A run itself lets all of that change."""
        settings = {name: value for name, value in self.plan["settings"].items() if _OF_SCORING.fullmatch(name)}
        # These two count only where they are set, so that the digests in a sweep's folder stay valid.
        if self.plan["settings"].get("judge_rubric_file"):
            settings["judge_rubric"] = self.plan["settings"]["judge_rubric_file"]
        if self.plan["settings"].get("extra_body"):
            settings["extra_body"] = self.plan["settings"]["extra_body"]
        return _digest([self.plan["eval_digest"], settings])

    @property
    def is_settled(self) -> bool:
        """Any other failure is tried again, as the machine may have caused it."""
        status = self.outcome.get("status")
        return status == "finished" or (status == "diverged" and self.outcome["settings"] == _digest(self.plan))

    def record(self, status: str, error: str | None = None) -> None:
        about = {"format_version": 2, "settings": _digest(self.plan), "steps": self.plan["steps"]}
        about["measured"] = self.measured
        WrittenFiles(self.folder).write_json("trial.json", about | {"status": status, "error": error})

    def run(self, **changes: Any) -> dict[str, Any]:
        places = {"output_dir": self.folder, "dump_evaluations": self.folder / "evaluations"}
        return run(self.recipe, self.settings | places | changes)

    def train(self, overwrites: bool) -> None:
        """Record how it ends. Only a signal is passed on."""
        private = WrittenFiles(self.folder).private
        private.mkdir(parents=True, exist_ok=True)
        with FileLock(private / "trial.lock"):  # a trial may outlive the sweep that started it
            if self.is_settled and not overwrites:
                return
            (self.folder / "trial.json").unlink(missing_ok=True)
            if "precompute_ref_log_probs" in self.plan["settings"] and not (self.folder / _REFERENCE).exists():
                (self.folder.parent / _REFERENCE).mkdir(exist_ok=True)
                (self.folder / _REFERENCE).unlink(missing_ok=True)
                (self.folder / _REFERENCE).symlink_to(Path("..", _REFERENCE), target_is_directory=True)
            try:
                self.run(overwrite_output_dir=overwrites)
                self.record("finished")
            except Exception as error:
                say(f"error: {error}" if isinstance(error, Refusal | RunFailure) else traceback.format_exc())
                self.record("diverged" if isinstance(error, Diverged) else "failed", str(error))


def combinations(recipe: Any, settings: dict[str, Any], grid: dict[str, list]) -> list[dict[str, Any]]:
    if not grid:
        rate = dry_run(recipe, settings)["settings"]["learning_rate"]
        grid = {"learning_rate": [float(f"{rate * factor:.3g}") for factor in _AROUND_DEFAULT]}
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def shared_settings(settings: dict[str, Any], grid: dict[str, list]) -> dict[str, Any]:
    """So that all trials are measured on the same rows, in the same batches."""
    shared: dict[str, Any] = {"do_train": True, "do_eval": True}
    if "per_device_train_batch_size" in grid:
        shared["per_device_eval_batch_size"] = min(grid["per_device_train_batch_size"])
    return shared | settings


def checked_trial(recipe: Any, settings: dict[str, Any], values: dict[str, Any], sweep: Path) -> Trial:
    """After its dry run."""
    name = ",".join(f"{setting}={as_text(value)}" for setting, value in values.items())
    try:
        plan = dry_run(recipe, settings | values)
    except Refusal as error:
        raise Refusal(f"With {name}: {error}") from None
    safe = re.sub(r"[^\w=,.+-]", "_", name)
    folder = sweep / (name if name == safe and len(name) < 200 else f"{safe[:180]}-{_digest(name)[:8]}")
    # A setting that has joined the grid since may have one of its values by default.
    same = (path for path in sorted(sweep.glob("*=*")) if _read_outcome(path).get("settings") == _digest(plan))
    named = {"run_name": f"{settings['run_name']} {name}"} if settings.get("run_name") else {}
    return Trial(recipe, values, settings | values | named, plan, folder if folder.exists() else next(same, folder))


def dry_run(recipe: Any, settings: dict[str, Any]) -> dict[str, Any]:
    try:
        with quiet():
            return run(recipe, settings, dry_run=True)
    except Refusal as error:
        raise Refusal(str(error).replace("--do_eval needs", "A sweep needs")) from None


def as_text(value: Any) -> str:
    return "+".join(map(as_text, value)) if isinstance(value, list) else str(value).removesuffix(".0")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _read_outcome(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "trial.json").read_bytes())
    except (OSError, ValueError):  # its run then says what is left to do
        return {}
