"""Train from a `ResumePoint` to a saved result, under the guards."""

from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerState

from callbacks.guards import DivergenceGuard, StopOnSignal
from recipes.files import remove, write_json, write_text
from recipes.inference.record import write_about
from recipes.run.card import write_card
from recipes.run.checkpoints import CheckpointKeeper, FindBestCheckpoint
from recipes.run.evaluation import evaluation_at, final_evaluation
from recipes.run.failures import failures_explained
from recipes.run.folder import RunFolder
from recipes.run.hub import Publisher, PushDuringTraining
from recipes.run.job import Job
from recipes.run.progress import close_loggers, quiet_trainer, say_comparison
from recipes.run.resume import ResumePoint
from trainers.runtime.console import say
from trainers.runtime.processes import on_any_process, on_main_process, summed


def train(job: Job, folder: RunFolder, start: ResumePoint, publisher: Publisher | None) -> None:
    with failures_explained(folder):
        trainer = quiet_trainer(job)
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


def _save_result(trainer: Trainer, job: Job, folder: RunFolder, start: ResumePoint, trained: dict[str, Any]) -> None:
    if start.details or not start.checkpoint:  # Trainer's own covers only the steps since resuming
        trained["train_loss"] = _loss_sum(trainer) / trainer.state.global_step
    after = final_evaluation(trainer, job) if job.data.eval else {}
    close_loggers(trainer)
    before = evaluation_at(trainer.state, 0)
    on_main_process(lambda: remove(folder.staging))
    trainer.save_model(str(folder.staging))  # on all processes, which gather a sharded model together
    on_main_process(lambda: _finish(job, folder, start, trainer.state, trained, before, after))
    say_comparison(before, after)
    say(f"Saved to {folder.path}")


def _begin(job: Job, folder: RunFolder, start: ResumePoint) -> None:
    if start.clears:
        folder.clear()
    for checkpoint in start.damaged:
        remove(checkpoint)
    folder.write_state(start.state)
    write_text(folder.path / "run.yaml", job.settings.to_yaml())
    write_json(folder.path / "data_report.json", job.data.report())


def _add_guards(trainer: Trainer, job: Job, folder: RunFolder, start: ResumePoint) -> StopOnSignal:
    stream = job.data.stream
    if stream and "stream" in start.details:
        stream.restore(start.details["stream"])
    trainer.loss_sum += start.details.get("loss_sum", 0.0)

    def describe() -> dict[str, Any]:
        details = {"identity": start.state.identity, "steps": job.steps, "loss_sum": _loss_sum(trainer)}
        on_main_process(lambda: _write_about(job, start, folder.path / f"checkpoint-{trainer.state.global_step}"))
        if stream:
            details["stream"] = stream.position(trainer.state.global_step * job.examples_per_step)
            on_main_process(lambda: write_json(folder.path / "data_report.json", job.data.report()))
        return details

    stopper = StopOnSignal()
    keeper = CheckpointKeeper(folder, trainer.args.save_total_limit, describe)
    # The divergence guard is last, so that it sees whether the others ask for a save.
    for callback in (FindBestCheckpoint(), stopper, keeper, DivergenceGuard(lambda: float(trainer.loss_sum))):
        trainer.add_callback(callback)
    return stopper


def _write_about(job: Job, start: ResumePoint, folder: Path) -> None:
    reference, entries = job.reference or job.origin, {}
    if job.settings.recipe.has_reference:
        weights = start.state.identity["reference model" if job.reference else "model"]
        entries = {"reference": reference.name, "reference_revision": reference.commit(), "reference_weights": weights}
    write_about(folder, job.settings, job.data.prompt_format, job.origin, entries)


def _loss_sum(trainer: Trainer) -> float:
    return float(summed(trainer.loss_sum)) / trainer.args.world_size


def _finish(
    job: Job, folder: RunFolder, start: ResumePoint, state: TrainerState, trained: dict, before: dict, after: dict
) -> None:
    report = job.data.report()
    write_json(folder.path / "data_report.json", report)
    for name, results in (("train", trained), ("eval", after), ("all", trained | after)):
        if results:
            write_json(folder.staging / f"{name}_results.json", results)
    state.save_to_json(folder.staging / "trainer_state.json")
    _write_about(job, start, folder.staging)
    write_card(folder.staging, job, report, state.log_history, before, after)
    folder.adopt_staged(start.state)
