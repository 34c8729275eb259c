"""A sweep's trials. Each is a run with one combination of the grid's values, in a folder that is named after them."""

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
from typing import Any, Literal

from filelock import FileLock

from recipes.run import run
from recipes.sweeps.grid import Grid, value_as_text
from recipes.toolkit import Recipe, WrittenFiles, say
from trainers import Diverged, Refusal, RunFailure

Status = Literal["finished", "diverged", "failed"]

# The default grid, as multiples of the recipe's learning rate. Small models and short runs do best above that rate.
_LEARNING_RATE_FACTORS = (0.3, 1, 3, 10)
_SETTING_THAT_AFFECTS_SCORES = re.compile(r"max_new_tokens|num_generations_eval|judge_(model|rubric)")
_REFERENCE_FOLDER = "reference_log_probs"
_LONGEST_FOLDER_NAME = 200


@dataclass
class Trial:
    recipe: Recipe
    values: dict[str, Any]  # its combination of the grid's values
    settings: dict[str, Any]  # all settings of its run
    plan: dict[str, Any]  # what its dry run returned
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def outcome(self) -> dict[str, Any]:
        """The content of trial.json, with the trial's `status` and any `error`. It is {} until the trial has ended."""
        return _read_outcome(self.folder)

    @property
    def evaluation_digest(self) -> str:
        """A hash of the eval rows and of the settings that affect the score. A run itself lets all of these change."""
        all_settings = self.plan["settings"]
        settings = {name: value for name, value in all_settings.items() if _SETTING_THAT_AFFECTS_SCORES.fullmatch(name)}
        # These two are included only when they are set, so that the hashes which earlier releases stored stay valid.
        if all_settings.get("judge_rubric_file"):
            settings["judge_rubric"] = all_settings["judge_rubric_file"]
        if all_settings.get("extra_body"):
            settings["extra_body"] = all_settings["extra_body"]
        return _digest([self.plan["eval_digest"], settings])

    @property
    def is_done(self) -> bool:
        """Whether it has finished, or has diverged with these same settings. Any other failure is worth a retry."""
        outcome = self.outcome
        if outcome.get("status") == "diverged":
            return outcome["settings"] == _digest_of_plan(self.plan)
        return outcome.get("status") == "finished"

    def record_outcome(self, status: Status, error: str | None = None) -> None:
        """Write trial.json, with how the trial ended and digests of its settings and its evaluation."""
        outcome = {
            "format_version": 2,
            "settings": _digest_of_plan(self.plan),
            "steps": self.plan["steps"],
            "measured": self.evaluation_digest,
            "status": status,
            "error": error,
        }
        WrittenFiles(self.folder).write_json("trial.json", outcome)

    def trainer_state(self) -> dict[str, Any]:
        """Return the contents of the trial's trainer_state.json."""
        return json.loads((self.folder / "trainer_state.json").read_bytes())

    def run(self, **changes: Any) -> dict[str, Any]:
        """Run the recipe in the trial's folder, with any changes to its settings, and return the metrics."""
        folders = {"output_dir": self.folder, "dump_evaluations": self.folder / "evaluations"}
        return run(self.recipe, self.settings | folders | changes, part_of=self.folder.parent)

    def train(self, overwrites: bool) -> None:
        """Train the trial and record how that ends. An error is printed and recorded, and only a signal is raised."""
        private_folder = WrittenFiles(self.folder).private
        private_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(private_folder / "trial.lock"):  # A trial's process may outlive the sweep that started it.
            if self.is_done and not overwrites:
                return
            (self.folder / "trial.json").unlink(missing_ok=True)
            if "precompute_ref_log_probs" in self.plan["settings"]:
                self._share_reference_log_probs()
            try:
                self.run(overwrite_output_dir=overwrites)
                self.record_outcome("finished")
            except Exception as error:
                has_message_for_user = isinstance(error, Refusal | RunFailure)
                say(f"error: {error}" if has_message_for_user else traceback.format_exc())
                self.record_outcome("diverged" if isinstance(error, Diverged) else "failed", str(error))

    def _share_reference_log_probs(self) -> None:
        """Link to one folder for all trials, so that only the first has to run the reference model."""
        link = self.folder / _REFERENCE_FOLDER
        if link.exists():
            return
        (self.folder.parent / _REFERENCE_FOLDER).mkdir(exist_ok=True)
        link.unlink(missing_ok=True)  # It may be a broken link.
        link.symlink_to(Path("..", _REFERENCE_FOLDER), target_is_directory=True)


def have_same_eval_tokens(trials: list[Trial]) -> bool:
    """Return whether metrics that are computed from tokens, such as perplexity, can be compared between the trials."""
    return len({trial.plan["eval_digest"] for trial in trials}) == 1


def combinations(recipe: Recipe, settings: dict[str, Any], grid: Grid) -> list[dict[str, Any]]:
    """Return each combination of the grid's values. An empty grid stands for four learning rates."""
    if not grid:
        default_rate = dry_run(recipe, settings)["settings"]["learning_rate"]
        grid = {"learning_rate": [float(f"{default_rate * factor:.3g}") for factor in _LEARNING_RATE_FACTORS]}
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def plan_trial(recipe: Recipe, shared: dict[str, Any], values: dict[str, Any], sweep_folder: Path) -> Trial:
    """Return the trial for one combination of the grid's values, after checking it with a dry run."""
    name = ",".join(f"{setting}={value_as_text(value)}" for setting, value in values.items())
    settings = shared | values
    try:
        plan = dry_run(recipe, settings)
    except Refusal as error:
        raise Refusal(f"With {name}: {error}") from None
    if shared.get("run_name"):
        settings["run_name"] = f"{shared['run_name']} {name}"
    return Trial(recipe, values, settings, plan, _folder_of_trial(sweep_folder, name, plan))


def dry_run(recipe: Recipe, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the result of a dry run with these settings, without printing anything."""
    try:
        with silenced():
            return run(recipe, settings, dry_run=True)
    except Refusal as error:
        # The sweep has added --do_eval, so the user wouldn't understand a message about that flag.
        raise Refusal(str(error).replace("--do_eval needs", "A sweep needs")) from None


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Discard whatever Python code prints to stdout and stderr inside the block."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def _folder_of_trial(sweep_folder: Path, name: str, plan: dict[str, Any]) -> Path:
    """Return the folder that is named after a trial, or that of an earlier trial with exactly the same settings."""
    safe_name = re.sub(r"[^\w=,.+-]", "_", name)
    if safe_name != name or len(name) >= _LONGEST_FOLDER_NAME:
        safe_name = f"{safe_name[:180]}-{_digest(name)[:8]}"
    folder = sweep_folder / safe_name
    if folder.exists():
        return folder

    # If a setting has been added to the grid, the earlier trials may have had one of its values as their default.
    for earlier_folder in sorted(sweep_folder.glob("*=*")):
        if _read_outcome(earlier_folder).get("settings") == _digest_of_plan(plan):
            return earlier_folder
    return folder


def _digest_of_plan(plan: dict[str, Any]) -> str:
    """Return a digest of a dry run's result. It omits an entry that the digests of earlier releases didn't have."""
    return _digest({name: value for name, value in plan.items() if name != "eval_rows_digest"})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _read_outcome(folder: Path) -> dict[str, Any]:
    """Return the contents of a trial's trial.json, or {} if the file is missing or damaged."""
    try:
        return json.loads((folder / "trial.json").read_bytes())
    except (OSError, ValueError):  # The trial is then run again, and resumes from whatever it has done.
        return {}
