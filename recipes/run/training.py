"""Train from a `Start` to a saved result, under the guards."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState
from transformers.integrations import TensorBoardCallback

from callbacks.guards import DivergenceGuard, StopOnSignal
from recipes.run.about import write_about
from recipes.run.card import write_card
from recipes.run.checkpoints import CheckpointKeeper, damage
from recipes.run.folder import RunFolder, remove, write_json, write_text
from recipes.run.hub import Publisher, PushDuringTraining
from recipes.run.job import Job
from recipes.run.progress import BriefProgress, say_comparison
from recipes.run.resume import Start
from trainers.console import notice, say
from trainers.errors import Refusal, RunFailure
from trainers.processes import on_any_process, on_main_process, summed

_WRITE_ERRORS = ("no space left", "file too large", "quota", "write failed", "unexpected pos", "iostream error")


def train(job: Job, folder: RunFolder, start: Start, publisher: Publisher | None) -> None:
    with _explained(job, folder):
        trainer = _quiet_trainer(job)
        # Only now, with the model loaded and nothing left to refuse, does the folder change.
        on_main_process(lambda: _begin(job, folder, start))
        stopper = _add_guards(trainer, job, folder, start)
        if publisher:
            trainer.add_callback(PushDuringTraining(trainer, publisher, folder, job.settings.run.push_each_evaluation))
        if start.checkpoint:
            say(f"Resuming from {start.checkpoint}")
        trainer.args.eval_on_start = (
            bool(job.data.eval) and not start.checkpoint and job.settings.given.get("eval_on_start", True)
        )
        try:
            trained = trainer.train(resume_from_checkpoint=start.checkpoint and str(start.checkpoint)).metrics
        finally:
            stopper.restore_handlers()
        if stopper.received:
            again = "the same command" + " without --overwrite_output_dir" * start.clears
            say(f"Stopped at step {trainer.state.global_step}, with a checkpoint. Run {again} to resume.")
            on_any_process(True)  # a launcher ends the others once one exits
            raise SystemExit(128 + stopper.received)
        stopper.catch_signals()  # training is done, so the best answer to a signal is to finish
        try:
            _save_result(trainer, job, folder, start, trained)
        finally:
            stopper.restore_handlers()


def _save_result(trainer: Trainer, job: Job, folder: RunFolder, start: Start, trained: dict[str, Any]) -> None:
    if start.details or not start.checkpoint:  # Trainer's own covers only the steps since resuming
        trained["train_loss"] = _loss_sum(trainer) / trainer.state.global_step
    after = _final_evaluation(trainer, job) if job.data.eval else {}
    _close_loggers(trainer)
    before = _evaluation_at(trainer.state, 0)
    on_main_process(lambda: remove(folder.staging))
    trainer.save_model(str(folder.staging))  # on all processes, which gather a sharded model together
    on_main_process(lambda: _finish(job, folder, start, trainer.state, trained, before, after))
    say_comparison(before, after)
    say(f"Saved to {folder.path}")


def evaluate_only(job: Job, folder: RunFolder) -> dict[str, Any]:
    """`--do_eval` without training. In the folder of a run it adds a file, and replaces none."""
    state_file = Path(job.origin.name, "trainer_state.json")
    loads_state = job.settings.get("load_states_in_eval_from_model_path")
    if loads_state and not state_file.is_file():
        raise Refusal(f"{job.origin.name} has no trainer_state.json. Name a checkpoint with --model_name_or_path.")
    with _explained(job, folder):
        trainer = _quiet_trainer(job)
        if loads_state:
            trainer.state = TrainerState.load_from_json(state_file)
            trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # it would write to the working directory
                callback.logging_dir = callback.logging_dir or str(folder.path / "runs" / "evaluation")
        if hasattr(trainer, "tabulate_reference"):
            trainer.tabulate_reference()
        metrics = _final_evaluation(trainer, job) | {"step": trainer.state.global_step}
        _close_loggers(trainer)
    is_a_run = folder.state() is not None or folder.checkpoints()
    names = [f"eval_results_step{metrics['step']}.json"] if is_a_run else ["eval_results.json", "all_results.json"]
    if trainer.is_world_process_zero():
        for name in names:
            write_json(folder.path / name, metrics)
        if not is_a_run and not folder.foreign_files():
            trainer.state.save_to_json(folder.path / "trainer_state.json")
    say_comparison({}, metrics)
    say(f"Saved to {folder.path / names[0]}")
    return metrics


def _quiet_trainer(job: Job) -> Trainer:
    trainer = job.make_trainer()
    trainer.writes_model_card = False  # TRL would write its own over the run's at each checkpoint
    trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else ProgressCallback)
    trainer.add_callback(BriefProgress(with_bars=not trainer.args.disable_tqdm))
    return trainer


def _begin(job: Job, folder: RunFolder, start: Start) -> None:
    if start.clears:
        folder.clear()
    for checkpoint in start.damaged:
        remove(checkpoint)
    folder.write_state(start.state)
    write_text(folder.path / "run.yaml", job.settings.to_yaml())
    write_json(folder.path / "data_report.json", job.data.report())


class _FindBestCheckpoint(TrainerCallback):
    """The state names the best checkpoint by a path, which moving the run folder leaves pointing nowhere."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.best_global_step:
            best = Path(args.output_dir, f"checkpoint-{state.best_global_step}")
            if best.is_dir():
                state.best_model_checkpoint = str(best)
            else:
                notice(f"the best checkpoint so far, {best.name}, is not here; the best is chosen among later ones")
                state.best_metric = state.best_global_step = None


def _add_guards(trainer: Trainer, job: Job, folder: RunFolder, start: Start) -> StopOnSignal:
    stream = job.data.stream
    if stream and "stream" in start.details:
        stream.restore(start.details["stream"])
    trainer.loss_sum += start.details.get("loss_sum", 0.0)

    def describe() -> dict[str, Any]:
        details = {"identity": start.state.identity, "steps": job.steps, "loss_sum": _loss_sum(trainer)}
        on_main_process(lambda: _write_about(job, folder.path / f"checkpoint-{trainer.state.global_step}"))
        if stream:
            details["stream"] = stream.position(trainer.state.global_step * job.examples_per_step)
            on_main_process(lambda: write_json(folder.path / "data_report.json", job.data.report()))
        return details

    stopper = StopOnSignal()
    keeper = CheckpointKeeper(folder, trainer.args.save_total_limit, describe)
    # The divergence guard is last, so that it sees whether the others ask for a save.
    for callback in (_FindBestCheckpoint(), stopper, keeper, DivergenceGuard(lambda: float(trainer.loss_sum))):
        trainer.add_callback(callback)
    return stopper


def _write_about(job: Job, folder: Path) -> None:
    write_about(folder, job.settings, job.data.report()["train"]["prompt_format"], job.reference or job.origin)


def _loss_sum(trainer: Trainer) -> float:
    return float(summed(trainer.loss_sum)) / trainer.args.world_size


def _evaluation_at(state: TrainerState, step: int) -> dict[str, Any]:
    entries = [entry for entry in state.log_history if entry["step"] == step and "eval_runtime" in entry]
    return {name: value for name, value in entries[-1].items() if name != "step"} if entries else {}


def _final_evaluation(trainer: Trainer, job: Job) -> dict[str, Any]:
    """Of the weights that are saved. The schedule's last evaluation serves, where it saw those."""
    state = trainer.state
    is_best = trainer.args.load_best_model_at_end and state.best_model_checkpoint
    is_fresh = job.settings.trains and not is_best and trainer.evaluated_step == state.global_step
    metrics = _evaluation_at(state, state.global_step) if is_fresh else trainer.evaluate()
    if job.settings.recipe.name == "clm":
        metrics["eval_accuracy"] = metrics["eval_token_accuracy"]  # the name that pretraining scripts read
    assert job.data.eval is not None
    return metrics | {"eval_samples": job.data.eval.tally.examples}


def _close_loggers(trainer: Trainer) -> None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback):
            callback.on_train_end(trainer.args, trainer.state, trainer.control)


def _finish(
    job: Job, folder: RunFolder, start: Start, state: TrainerState, trained: dict, before: dict, after: dict
) -> None:
    report = job.data.report()
    write_json(folder.path / "data_report.json", report)
    for name, results in (("train", trained), ("eval", after), ("all", trained | after)):
        if results:
            write_json(folder.staging / f"{name}_results.json", results)
    state.save_to_json(folder.staging / "trainer_state.json")
    _write_about(job, folder.staging)
    write_card(folder.staging, job, report, state.log_history, before, after)
    folder.adopt_staged(start.state)


@contextmanager
def _explained(job: Job, folder: RunFolder) -> Iterator[None]:
    """Turn a full disk and a lack of memory into what the user can do about them."""
    try:
        yield
    except (Refusal, RunFailure):
        raise
    except (OSError, RuntimeError, MemoryError, SafetensorError) as error:
        text = str(error).lower()
        if (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or "allocate memory" in text
            or "out of memory" in text
        ):
            raise RunFailure(
                "Out of memory. These help, in this order: --activation_checkpointing (the run resumes with it); a "
                "lower --per_device_train_batch_size with a higher --gradient_accumulation_steps; a lower "
                "--max_length; --use_peft; --load_in_4bit."
            ) from error
        if not any(sign in text for sign in _WRITE_ERRORS):
            raise
        failure = folder.write_failure("a checkpoint or the result", error)
        if job.settings.training.should_save:  # give the room back
            remove(folder.staging)
            for checkpoint in folder.checkpoints()[-1:]:
                if damage(checkpoint, may_be_stock=True):
                    remove(checkpoint)
        raise failure from error
