"""What is pushed while a run trains."""

import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from callbacks.checkpoints import MANIFEST
from recipes.run.checkpoints import manifest
from recipes.run.folder import RunFolder
from recipes.run.hub import LAST_CHECKPOINT, Publisher, published
from recipes.run.weights import weights_problem
from trainers.runtime.console import notice
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_main_process


class PushDuringTraining(TrainerCallback):
    """Honours `--hub_strategy` and `--push_each_evaluation`. A failure is reported, and training goes on."""

    def __init__(self, trainer: Trainer, publisher: Publisher, folder: RunFolder, each_evaluation: bool) -> None:
        self.trainer, self.publisher, self.folder, self.each_evaluation = trainer, publisher, folder, each_evaluation

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        def push() -> None:
            checkpoint = self.folder.path / f"checkpoint-{state.global_step}"
            names = list((manifest(checkpoint) or {})["files"])
            files = published(checkpoint, names)
            if args.hub_strategy != "every_save":
                prefix = LAST_CHECKPOINT if args.hub_strategy == "checkpoint" else checkpoint.name
                files |= {f"{prefix}/{name}": checkpoint / name for name in (*names, MANIFEST)}
            elif weights_problem(checkpoint):
                notice(f"{checkpoint.name} is not pushed: this launcher config saves it only as shards")
            self._push(files, state.global_step)

        # At the last step the final push follows, unless the checkpoint itself is wanted.
        if args.hub_strategy != "end" and (args.hub_strategy != "every_save" or state.global_step < state.max_steps):
            on_main_process(push)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        def push() -> None:
            self._push(published(staging, [path.name for path in staging.iterdir()]), step, f"step{step}")
            shutil.rmtree(staging)

        staging, step = self.folder.staging, state.global_step
        if self.each_evaluation and step:
            self.trainer.save_model(str(staging))
            on_main_process(push)

    def _push(self, files: dict[str, Path], step: int, branch: str | None = None) -> None:
        try:
            self.publisher.push(files, f"Training in progress, step {step}", branch)
        except RunFailure as error:
            notice(f"{error} Training goes on.")
