"""Push the model and its checkpoints to the hub while a run is still training."""

import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.checkpoints import MANIFEST
from recipes.run.checkpoints import read_run_manifest
from recipes.run.folder import RunFolder
from recipes.run.hub import LAST_CHECKPOINT, Publisher
from recipes.run.hub_files import publishable_files
from recipes.run.weights import weights_problem
from trainers.runtime.console import notice
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_main_process


class PushDuringTraining(TrainerCallback):
    """Applies `--hub_strategy` and `--push_each_evaluation`. A failed push is reported, and training continues."""

    def __init__(self, trainer: Trainer, publisher: Publisher, folder: RunFolder, pushes_each_evaluation: bool) -> None:
        self.trainer = trainer
        self.publisher = publisher
        self.folder = folder
        self.pushes_each_evaluation = pushes_each_evaluation

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Push what --hub_strategy asks for from the checkpoint that was just saved."""
        if args.hub_strategy == "end":
            return
        is_last_step = state.global_step >= state.max_steps
        if args.hub_strategy == "every_save" and is_last_step:
            return  # The run's final push follows, with the same model.
        on_main_process(lambda: self._push_saved_step(args.hub_strategy, state.global_step))

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """With --push_each_evaluation, push the evaluated model to a branch of its own, unless it is untrained."""
        step = state.global_step
        if self.pushes_each_evaluation and step:
            self.trainer.save_model(str(self.folder.staging))  # All processes call this, to gather a sharded model.
            on_main_process(lambda: self._push_staged_model(step))

    def _push_saved_step(self, hub_strategy: str, step: int) -> None:
        """Push the model in a step's checkpoint. Unless the strategy is every_save, push the checkpoint itself too."""
        checkpoint = self.folder.path / f"checkpoint-{step}"
        names = list(read_run_manifest(checkpoint)["files"])
        files = publishable_files(checkpoint, names)

        if hub_strategy != "every_save":
            folder_on_hub = LAST_CHECKPOINT if hub_strategy == "checkpoint" else checkpoint.name
            for name in (*names, MANIFEST):
                files[f"{folder_on_hub}/{name}"] = checkpoint / name
        elif weights_problem(checkpoint):
            notice(
                f"The model in {checkpoint.name} is not pushed to the hub, because this launcher config saves "
                "checkpoints only as shards, which `from_pretrained` can't load. Training continues."
            )
        self._push_or_warn(files, step)

    def _push_staged_model(self, step: int) -> None:
        """Push the model in the staging folder to the branch step<N>, and then remove that folder."""
        staging = self.folder.staging
        names = [path.name for path in staging.iterdir()]
        self._push_or_warn(publishable_files(staging, names), step, branch=f"step{step}")
        shutil.rmtree(staging)

    def _push_or_warn(self, files: dict[str, Path], step: int, branch: str | None = None) -> None:
        """Push `files`, a map from names on the hub to local paths. If that fails, only print a notice."""
        try:
            self.publisher.push(files, f"Training in progress, step {step}", branch)
        except RunFailure as error:
            notice(f"{error} Training continues.")
