"""A recipe's command with `--do_eval` and no training. In the folder of a run it adds a file, and replaces none."""

from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState
from transformers.integrations import TensorBoardCallback

from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.run.building import load_trainer
from recipes.run.failures import failures_explained
from recipes.run.final_metrics import final_evaluation
from recipes.run.folder import RunFolder
from recipes.run.outputs import GrowingFiles
from recipes.run.patches import patch_for_run
from recipes.run.progress import Progress, say_comparison
from recipes.run.trackers import Trackers
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal
from trainers.runtime.processes import on_main_process


def evaluate_only(recipe: Recipe, job: Job, folder: RunFolder) -> dict[str, Any]:
    """Evaluate the model with the recipe's trainer, save the metrics and return them."""
    with failures_explained(folder):
        trainer = load_trainer(recipe, job)
        progress = Progress(job, trainer)
        growing_files = GrowingFiles(folder.files, trainer)
        trackers = Trackers(trainer)
        patch_for_run(trainer, folder, progress, trackers)

        if job.settings.loading.load_states_in_eval_from_model_path:
            _load_trainer_state(trainer, Path(job.models.source.name))
        on_main_process(growing_files.begin)
        _keep_tensorboard_logs_in(folder, trainer)

        metrics = final_evaluation(trainer, job, last_evaluated_step=None)
        metrics["step"] = trainer.state.global_step
        trackers.close("finished")

        is_folder_of_a_run = folder.state() is not None or bool(folder.checkpoints())
        if is_folder_of_a_run:
            file_names = [f"eval_results_step{metrics['step']}.json"]
        else:
            file_names = ["eval_results.json", "all_results.json"]
        if trainer.is_world_process_zero():
            growing_files.record()
            for name in file_names:
                folder.files.write_json(name, metrics)
            if not is_folder_of_a_run and not folder.files_a_run_would_replace():
                with folder.files.writing("trainer_state.json") as path:
                    trainer.state.save_to_json(path)

    say_comparison(job, {}, metrics)
    say(f"Saved to {folder.path / file_names[0]}")
    return metrics


def _load_trainer_state(trainer: Trainer, checkpoint: Path) -> None:
    """Give the trainer a checkpoint's step and history, so that the evaluation is logged at that step."""
    state_file = checkpoint / "trainer_state.json"
    if not state_file.is_file():
        raise Refusal(
            f"--load_states_in_eval_from_model_path reads the step from {state_file}, but that file is missing. Pass a "
            "run's checkpoint-N folder as --model_name_or_path."
        )
    trainer.state = TrainerState.load_from_json(state_file)
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()


def _keep_tensorboard_logs_in(folder: RunFolder, trainer: Trainer) -> None:
    """Without training, TensorBoard's callback would write to the working directory."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and not callback.logging_dir:
            callback.logging_dir = str(folder.path / "runs" / "evaluation")
