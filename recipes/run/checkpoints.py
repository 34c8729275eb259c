"""Save, verify and rotate a run's checkpoints.

A checkpoint is complete once it has a manifest, checkpoint.json, which holds its files' checksums and the run's
identity. A checkpoint is removed only if the folder's record of written files shows that the run wrote it.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerControl, TrainerState, TrainingArguments

from callbacks.checkpoints import MANIFEST, NOT_NEEDED_TO_RESUME, VerifiedCheckpoints, manifest_problem
from recipes.compat.folders import current_manifest
from recipes.run.folder import RunFolder
from recipes.storage.files import find_file_damage
from recipes.storage.written import Fingerprint
from trainers.runtime.processes import on_main_process

# A README.md that is more than this much newer than its checkpoint's manifest counts as edited by the user.
_EDITED_AFTER_SECONDS = 1


class RunCheckpoints(VerifiedCheckpoints):
    """Adds a description of the run to each checkpoint's manifest, and removes only checkpoints that the run wrote.

    `describe_run` returns that description. `has_new_length` says that the run's total number of steps has changed
    since the checkpoint that it resumes from.
    """

    def __init__(self, folder: RunFolder, describe_run: Callable[[], dict[str, Any]], has_new_length: bool) -> None:
        super().__init__()
        self.folder = folder
        self.describe_run = describe_run
        self.has_new_length = has_new_length
        self.last_saved_step = 0  # the step of the latest complete checkpoint in the run's own folder

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Adapt the state and the scheduler that were restored from a checkpoint to this attempt's settings."""
        super().on_train_begin(args, state, control)
        resumes_from_own_folder = (self.folder.path / f"checkpoint-{state.global_step}" / MANIFEST).is_file()
        self.last_saved_step = state.global_step if resumes_from_own_folder else 0

        # A restored state has the earlier attempt's intervals for logging, evaluating and saving.
        state.compute_steps(args, state.max_steps)

        scheduler = kwargs["lr_scheduler"]
        scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate may have wrapped it.
        if self.has_new_length and isinstance(scheduler, LambdaLR):
            # The checkpoint holds the next step's learning rate under the old schedule, which is zero if that schedule
            # had ended. Repeating the scheduler's last step computes the rate under the new schedule.
            scheduler.last_epoch -= 1
            scheduler.step()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """End training with a checkpoint, so that the run can be lengthened. Never overwrite a complete checkpoint."""
        is_last_step = state.global_step >= state.max_steps or control.should_training_stop
        needs_final_checkpoint = is_last_step and args.save_strategy != "no"
        is_saved_already = self.last_saved_step == state.global_step
        control.should_save = (control.should_save or needs_final_checkpoint) and not is_saved_already

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Complete the checkpoint with its manifest, and remember its step."""
        super().on_save(args, state, control)
        self.last_saved_step = state.global_step

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Remove the older checkpoints that are left if an attempt was killed just after saving the final one."""
        has_final_checkpoint = self.last_saved_step == state.global_step

        def remove_leftovers() -> None:
            if has_final_checkpoint:
                self.remove_old_checkpoints(self.folder.path, state)

        # All processes must make this call, even those whose disk doesn't show the final checkpoint.
        on_main_process(remove_leftovers)

    def why_unusable(self, checkpoint: Path) -> str | None:
        """Return what is wrong with the checkpoint, or None. One without a manifest may be valid too."""
        return checkpoint_problem(checkpoint, may_lack_manifest=True)

    def extra_manifest_entries(self, state: TrainerState) -> dict[str, Any]:
        """Return the description of the run that is added to a checkpoint's manifest."""
        return self.describe_run()

    def checksums(self, checkpoint: Path) -> dict[str, str]:
        """Record the checkpoint's files as written by the run, and return their checksums by relative path."""
        recorded = self.folder.files.record(checkpoint.name)
        prefix = f"{checkpoint.name}/"
        return {name.removeprefix(prefix): fingerprint.checksum for name, fingerprint in recorded.items()}

    def write_manifest(self, checkpoint: Path, listing: dict[str, Any]) -> None:
        """Write `listing` as the checkpoint's manifest, and record that file as written by the run."""
        self.folder.files.write_json(f"{checkpoint.name}/{MANIFEST}", listing)

    def removable_checkpoints(self, folder: Path) -> list[Path]:
        """Return the checkpoints that the run wrote, except one that the user named to resume from."""
        state = self.folder.state()
        input_checkpoint = state.resumed_from if state else None
        return [path for path in self.folder.own_checkpoints() if str(path.resolve()) != input_checkpoint]

    def remove(self, checkpoint: Path) -> None:
        """Discard the checkpoint through the run's record of the files that it wrote."""
        self.folder.files.discard(checkpoint.name)


def restore_file_record(folder: RunFolder, identities: Iterable[dict[str, Any]] = ()) -> None:
    """Add a run's results and checkpoints to the folder's record of written files, where the record lacks them.

    That happens when a folder is copied without its record. A checkpoint counts as the run's if its identity is that in
    run_state.json, or is one of `identities`.
    """
    state = folder.state()
    own_identities = list(identities)
    fingerprints: dict[str, Fingerprint | None] = {}

    if state:
        own_identities.append(state.identity)
        for name in state.results:
            is_recorded = bool(folder.files.names(name))
            if not is_recorded:
                # Nothing shows whether a result was edited. Without a fingerprint, it is moved aside and not deleted.
                fingerprints |= dict.fromkeys(folder.files.existing_names(name))

    for checkpoint in set(folder.checkpoints()) - set(folder.own_checkpoints()):
        stored = read_run_manifest(checkpoint)
        if stored and stored["identity"] in own_identities:
            fingerprints |= _fingerprints_as_saved(checkpoint, stored)
    folder.files.add_missing_records(fingerprints)


def _fingerprints_as_saved(checkpoint: Path, stored: dict[str, Any]) -> dict[str, Fingerprint | None]:
    """Return the fingerprint that each of a checkpoint's files had when it was saved, or None for an edited file.

    `stored` is the checkpoint's manifest. The keys are paths relative to the run's folder.
    """
    fingerprints: dict[str, Fingerprint | None] = {}
    for name, size in stored["files"].items():
        fingerprints[f"{checkpoint.name}/{name}"] = Fingerprint(size, stored["checksums"].get(name, ""))

    # The manifest doesn't list the files that resuming can do without.
    saved_at = (checkpoint / MANIFEST).stat().st_mtime
    for name in NOT_NEEDED_TO_RESUME:
        path = checkpoint / name
        if path.is_file():
            is_edited = name == "README.md" and path.stat().st_mtime > saved_at + _EDITED_AFTER_SECONDS
            fingerprints[f"{checkpoint.name}/{name}"] = None if is_edited else Fingerprint.of(path)
    return fingerprints


def read_run_manifest(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's checkpoint.json, or {} if it has none that a run of this package wrote."""
    stored = current_manifest(checkpoint)
    describes_a_run = stored.keys() >= {"steps", "identity", "checksums"}
    return stored if describes_a_run else {}


def checkpoint_problem(checkpoint: Path, may_lack_manifest: bool) -> str | None:
    """Return why a run can't resume from the checkpoint, or None if the checkpoint is valid.

    `may_lack_manifest` also accepts the checkpoint of another program, which has no checkpoint.json.
    """
    if not checkpoint.is_dir():
        return "there is no such folder"
    if may_lack_manifest and not (checkpoint / MANIFEST).exists():
        return _problem_without_manifest(checkpoint)
    return manifest_problem(checkpoint, current_manifest(checkpoint))


def _problem_without_manifest(checkpoint: Path) -> str | None:
    """Return which file of another program's checkpoint is missing or can't be opened, or None if all is well."""
    needed_patterns = {
        "trainer_state.json": "trainer_state.json",
        "the weights file": "*model*",
        "rng_state.pth": "rng_state*",
    }
    is_from_deepspeed = any(checkpoint.glob("global_step*"))  # That subfolder holds its optimizer and scheduler.
    if not is_from_deepspeed:
        needed_patterns |= {"optimizer.pt": "optimizer*", "scheduler.pt": "scheduler.pt"}
    for description, pattern in needed_patterns.items():
        if not any(checkpoint.glob(pattern)):
            return f"{description} is missing"

    for file in sorted(checkpoint.iterdir()):
        problem = find_file_damage(file)
        if problem:
            return problem
    return None
