"""Open and close a training run in the experiment trackers: TensorBoard, MLflow, wandb and trackio.

A training run is a single run in each tracker, however often it is resumed, and includes the final evaluation.
transformers' own callbacks would start a new run on each resume, and close it before that evaluation.
"""

import copy
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from accelerate.utils import patch_environment
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import MLflowCallback, TensorBoardCallback, TrackioCallback, WandbCallback

from callbacks.samples import SamplesCallback
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    import wandb

Outcome = Literal["finished", "stopped", "failed"]
_TRACKER_CALLBACKS = (TensorBoardCallback, MLflowCallback, TrackioCallback, WandbCallback)
# Every training log has "loss" and every evaluation log has "eval_runtime", so these two show which logs a tracker
# already has. Each maps to the name that trackio stores it under. MLflow stores them under Trainer's names.
_MARKER_METRICS = {"loss": "train/loss", "eval_runtime": "eval/runtime"}
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_WANDB_EXIT_CODE = {"finished": 0, "stopped": 255, "failed": 1}


class Trackers:
    """The experiment trackers that --report_to has added to a trainer."""

    def __init__(self, trainer: Trainer) -> None:
        """Find the trainer's tracker callbacks, and refuse a setup in which trackio would destroy data on the hub."""
        self.trainer = trainer
        all_callbacks = trainer.callback_handler.callbacks
        self._callbacks = [callback for callback in all_callbacks if isinstance(callback, _TRACKER_CALLBACKS)]
        self._wandb_run: wandb.Run | None = None  # This stays None for a wandb run that the user has opened.

        uses_trackio = any(isinstance(callback, TrackioCallback) for callback in self._callbacks)
        runs_in_space = "SPACE_REPO_NAME" in os.environ
        if uses_trackio and runs_in_space and "TRACKIO_DATASET_ID" in os.environ:
            raise Refusal(
                "TRACKIO_DATASET_ID is set and this run is inside a Hugging Face Space, where trackio would squash "
                "that dataset's commit history for good. Unset the variable, and use --trackio_space_id to keep the "
                "logs."
            )

    def keep_open_after_training(self) -> None:
        """Patch the trackers' callbacks not to end their runs when training ends. `close` does that instead."""
        for callback in self._callbacks:
            callback.on_train_end = lambda *_, **__: None

    def open(self, earlier_ids: dict[str, str], step: int) -> dict[str, str]:
        """Start or continue the run in each tracker, and return its ids. Call this on the main process only.

        `earlier_ids` is what this method returned before the run was interrupted, or {} for a new run. `step` is the
        step that the run resumes from. The result has an id for each tracker, and the run's general id under "name".
        """
        args = self.trainer.args
        output_dir = Path(args.output_dir)
        is_resumed = bool(earlier_ids)
        ids = {"name": _new_run_id()} | earlier_ids

        is_named_by_user = bool(args.run_name)
        if not is_named_by_user:
            args.run_name = f"{output_dir.resolve().name}-{ids['name']}"

        for callback in self._callbacks:
            if isinstance(callback, TensorBoardCallback):
                self._open_tensorboard(callback, output_dir / "runs" / ids["name"], step)
            elif isinstance(callback, MLflowCallback):
                ids["mlflow"] = self._open_mlflow(callback, ids.get("mlflow"))
            elif isinstance(callback, WandbCallback):
                ids["wandb"] = self._open_wandb(callback, ids.get("wandb", ids["name"]), is_resumed)
            elif isinstance(callback, TrackioCallback):
                unique_suffix = ids["name"] if is_named_by_user and not is_resumed else ""
                ids["trackio"] = self._open_trackio(callback, ids.get("trackio", args.run_name), unique_suffix)
        return ids

    def close(self, outcome: Outcome) -> None:
        """End the run in each tracker. MLflow and wandb also record whether it finished, was stopped or failed."""
        trainer = self.trainer
        for callback in self._callbacks:
            if isinstance(callback, MLflowCallback):
                _end_mlflow_run(callback, outcome)
            # The class's method is called, because `keep_open_after_training` has disabled the one on the object.
            type(callback).on_train_end(
                callback,
                trainer.args,
                trainer.state,
                trainer.control,
                model=trainer.model,
                processing_class=trainer.processing_class,
            )
        if self._wandb_run:
            self._wandb_run.finish(exit_code=_WANDB_EXIT_CODE[outcome])

    def _open_tensorboard(self, callback: TensorBoardCallback, default_folder: Path, resumed_step: int) -> None:
        """Give the TensorBoard callback a writer that continues the run's log, and share it with `SamplesCallback`."""
        # A killed run may have logged steps after its checkpoint. Those are hidden, since they will be logged again.
        first_hidden_step = resumed_step + 1 if resumed_step else 0
        callback.tb_writer = SummaryWriter(callback.logging_dir or default_folder, purge_step=first_hidden_step)
        for other_callback in self.trainer.callback_handler.callbacks:
            if isinstance(other_callback, SamplesCallback):
                other_callback.writer = callback.tb_writer

    def _open_mlflow(self, callback: MLflowCallback, run_id: str | None) -> str:
        """Continue the MLflow run `run_id` if that is possible, or else start one. Return the id of the open run."""
        import mlflow

        if run_id and not mlflow.active_run():
            with suppress(mlflow.MlflowException):
                run_id = self._set_up_mlflow(
                    callback,
                    MLFLOW_RUN_ID=os.environ.get("MLFLOW_RUN_ID", run_id),
                    MLFLOW_MAX_LOG_PARAMS="0",  # A run's parameters can't change, so they aren't logged again.
                )
                already_logged: set[tuple[str, int]] = set()
                for name in _MARKER_METRICS:
                    history = mlflow.MlflowClient().get_metric_history(run_id, name)
                    already_logged.update((name, point.step) for point in history)
                _skip_repeated_logs(callback, already_logged)
                return run_id
            notice(f"The MLflow run {run_id} can't be resumed, so further metrics are logged to a new MLflow run.")
        return self._set_up_mlflow(callback)

    def _set_up_mlflow(self, callback: MLflowCallback, **environment: str) -> str:
        """Let transformers' callback open an MLflow run under these environment variables, and return the run's id."""
        import mlflow

        with patch_environment(**environment):  # transformers reads MLflow's settings only from the environment.
            callback.setup(self.trainer.args, self.trainer.state, self.trainer.model)
        return mlflow.active_run().info.run_id  # type: ignore[union-attr]

    def _open_wandb(self, callback: WandbCallback, run_id: str, is_resumed: bool) -> str:
        """Start or continue the wandb run `run_id`, unless the user has already opened one. Return the id to store."""
        import wandb

        if wandb.run is not None:
            return run_id

        project = os.environ.get("WANDB_PROJECT", "huggingface")
        name = self.trainer.args.run_name
        try:
            run = wandb.init(id=os.environ.get("WANDB_RUN_ID", run_id), resume="allow", project=project, name=name)
        except wandb.errors.CommError:  # wandb doesn't allow the id of a deleted run to be used again.
            if not is_resumed:
                raise
            notice(f"The wandb run {run_id} can't be resumed, so further metrics are logged to a new wandb run.")
            run = wandb.init(id=_new_run_id(), project=project, name=name)
        self._wandb_run = run

        last_logged_step = run.summary.get("train/global_step", 0) if run.resumed else 0
        _skip_repeated_logs(callback, {("loss", step) for step in range(last_logged_step + 1)})
        return run.id

    def _open_trackio(self, callback: TrackioCallback, name: str, unique_suffix: str) -> str:
        """Start or continue a trackio run, and return its name, which is also its id.

        trackio continues any existing run of the same name. To prevent that for a new run, pass a `unique_suffix`. It
        is added if the name is taken, or if the logs go to a server, whose names aren't known here.
        """
        from trackio.sqlite_storage import SQLiteStorage

        args = copy.copy(self.trainer.args)  # The other trackers keep the run's name without the suffix.
        is_remote = args.trackio_space_id or os.environ.get("TRACKIO_SPACE_ID") or os.environ.get("TRACKIO_SERVER_URL")
        name_may_be_taken = is_remote or name in SQLiteStorage.get_runs(args.project)
        args.run_name = f"{name}-{unique_suffix}" if unique_suffix and name_may_be_taken else name

        already_logged = set()
        for log in SQLiteStorage.get_logs(args.project, args.run_name):
            for trainer_name, trackio_name in _MARKER_METRICS.items():
                if trackio_name in log:
                    already_logged.add((trainer_name, log["train/global_step"]))
        _skip_repeated_logs(callback, already_logged)

        callback.setup(args, self.trainer.state, self.trainer.model)
        return args.run_name


def _new_run_id() -> str:
    """Return the local time with four random hex digits, such as 20250131-142501-9f3a."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _end_mlflow_run(callback: MLflowCallback, outcome: Outcome) -> None:
    """End the MLflow run with the status for `outcome`, if the callback started that run and the user didn't."""
    if callback._auto_end_run:
        callback._ml_flow.end_run(_MLFLOW_STATUS[outcome])
    # Otherwise the callback would end whichever MLflow run is active when it is garbage-collected.
    callback._auto_end_run = False


def _skip_repeated_logs(callback: TrainerCallback, already_logged: set[tuple[str, int]]) -> None:
    """Patch a tracker's callback to drop each log that has one of the (metric name, step) pairs in `already_logged`.

    A killed run may have logged steps after its last checkpoint. The resumed run repeats those steps, and MLflow, wandb
    and trackio can't delete the earlier entries.
    """
    original_on_log = callback.on_log

    def on_log(
        args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **kwargs: Any
    ) -> None:
        is_repeated = any((name, state.global_step) in already_logged for name in logs)
        if not is_repeated:
            original_on_log(args, state, control, logs=logs, **kwargs)

    callback.on_log = on_log
