"""One training is one run in each tracker, however often it is resumed, and its last evaluation is part of it."""

import copy
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from accelerate.utils import patch_environment
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import MLflowCallback, TensorBoardCallback, TrackioCallback, WandbCallback

from callbacks.samples import SamplesCallback
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

Outcome = Literal["finished", "stopped", "failed"]
_KINDS = (TensorBoardCallback, MLflowCallback, TrackioCallback, WandbCallback)
# A metric that each log of a step has, and its name in most trackers.
_ONCE = {"loss": "train/loss", "eval_runtime": "eval/runtime"}
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_WANDB_EXIT_CODE = {"finished": 0, "stopped": 255, "failed": 1}


class Trackers:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._callbacks = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, _KINDS)]
        uses_trackio = any(isinstance(callback, TrackioCallback) for callback in self._callbacks)
        if uses_trackio and {"TRACKIO_DATASET_ID", "SPACE_REPO_NAME"} <= os.environ.keys():
            raise Refusal(
                "Inside a Space, trackio would squash the history of the data set that TRACKIO_DATASET_ID names. "
                "Unset it, and keep the logs with --trackio_space_id."
            )
        self._wandb_run: Any = None  # if it was opened here

    def keep_open_after_training(self) -> None:
        """Patch the trackers' callbacks not to end their runs when training ends. `close` does that instead."""
        for callback in self._callbacks:
            callback.on_train_end = lambda *_, **__: None

    def open(self, ids: dict[str, str], step: int) -> dict[str, str]:
        """On the main process. Takes the ids of the attempt that reached `step`, if any, and returns this one's."""
        args, folder = self.trainer.args, Path(self.trainer.args.output_dir)
        goes_on, ids = bool(ids), {"name": _new_id()} | ids
        is_named = bool(args.run_name)
        args.run_name = args.run_name or f"{folder.resolve().name}-{ids['name']}"
        for callback in self._callbacks:
            if isinstance(callback, TensorBoardCallback):
                self._open_tensorboard(callback, folder / "runs" / ids["name"], step)
            elif isinstance(callback, MLflowCallback):
                ids["mlflow"] = self._open_mlflow(callback, ids.get("mlflow"))
            elif isinstance(callback, WandbCallback):
                ids["wandb"] = self._open_wandb(callback, ids.get("wandb", ids["name"]), goes_on)
            elif isinstance(callback, TrackioCallback):
                suffix = ids["name"] if is_named and not goes_on else ""
                ids["trackio"] = self._open_trackio(callback, ids.get("trackio", args.run_name), suffix)
        return ids

    def close(self, outcome: Outcome) -> None:
        trainer = self.trainer
        parts = {"model": trainer.model, "processing_class": trainer.processing_class}
        for callback in self._callbacks:
            if isinstance(callback, MLflowCallback):
                if callback._auto_end_run:
                    callback._ml_flow.end_run(_MLFLOW_STATUS[outcome])
                callback._auto_end_run = False  # or collecting it would end a later training's run
            type(callback).on_train_end(callback, trainer.args, trainer.state, trainer.control, **parts)
        if self._wandb_run:
            self._wandb_run.finish(exit_code=_WANDB_EXIT_CODE[outcome])

    def _open_tensorboard(self, callback: TensorBoardCallback, folder: Path, step: int) -> None:
        # What a killed attempt logged after its checkpoint is hidden, as it is logged again.
        callback.tb_writer = SummaryWriter(callback.logging_dir or folder, purge_step=step + 1 if step else 0)
        for other in self.trainer.callback_handler.callbacks:
            if isinstance(other, SamplesCallback):
                other.writer = callback.tb_writer

    def _open_mlflow(self, callback: MLflowCallback, run_id: str | None) -> str:
        import mlflow

        def set_up(**variables: str) -> str:
            with patch_environment(**variables):  # transformers takes MLflow's settings from there alone
                callback.setup(self.trainer.args, self.trainer.state, self.trainer.model)
            return mlflow.active_run().info.run_id  # type: ignore[union-attr]

        if run_id and not mlflow.active_run():
            with suppress(mlflow.MlflowException):  # a run's parameters can't change, so they are logged only once
                run_id = set_up(MLFLOW_RUN_ID=os.environ.get("MLFLOW_RUN_ID", run_id), MLFLOW_MAX_LOG_PARAMS="0")
                histories = {name: mlflow.MlflowClient().get_metric_history(run_id, name) for name in _ONCE}
                _skip_logged(callback, {(name, point.step) for name in _ONCE for point in histories[name]})
                return run_id
            notice(f"MLflow has no run {run_id} to go on with, so a new one starts")
        return set_up()

    def _open_wandb(self, callback: WandbCallback, run_id: str, goes_on: bool) -> str:
        import wandb

        if wandb.run is not None:
            return run_id
        options = {"project": os.environ.get("WANDB_PROJECT", "huggingface"), "name": self.trainer.args.run_name}
        try:
            self._wandb_run = wandb.init(id=os.environ.get("WANDB_RUN_ID", run_id), resume="allow", **options)
        except wandb.errors.CommError:  # the id of a deleted run can't be used again
            if not goes_on:
                raise
            notice(f"wandb can't go on with the run {run_id}, so a new one starts")
            self._wandb_run = wandb.init(id=_new_id(), **options)
        reached = self._wandb_run.summary.get("train/global_step", 0) if self._wandb_run.resumed else 0
        _skip_logged(callback, {("loss", step) for step in range(reached + 1)})
        return self._wandb_run.id

    def _open_trackio(self, callback: TrackioCallback, name: str, suffix: str) -> str:
        """It goes on with any run of that name, so a new one whose name may be taken gets the suffix."""
        from trackio.sqlite_storage import SQLiteStorage

        args = copy.copy(self.trainer.args)
        is_remote = args.trackio_space_id or os.environ.get("TRACKIO_SPACE_ID") or os.environ.get("TRACKIO_SERVER_URL")
        may_be_taken = is_remote or name in SQLiteStorage.get_runs(args.project)
        args.run_name = f"{name}-{suffix}" if suffix and may_be_taken else name
        logs = SQLiteStorage.get_logs(args.project, args.run_name)
        _skip_logged(
            callback, {(ours, log["train/global_step"]) for log in logs for ours in _ONCE if _ONCE[ours] in log}
        )
        callback.setup(args, self.trainer.state, self.trainer.model)
        return args.run_name


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _skip_logged(callback: TrainerCallback, logged: set[tuple[str, int]]) -> None:
    """A killed attempt has logged steps after its checkpoint, and these trackers can't take them back."""
    stock = callback.on_log

    def on_log(args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict, **parts: Any) -> None:
        if not any((name, state.global_step) in logged for name in logs):
            stock(args, state, control, logs=logs, **parts)

    callback.on_log = on_log
