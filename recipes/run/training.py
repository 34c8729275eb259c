"""`Attempt`: one call of a recipe's command, from its starting point to a saved result.

A run that is interrupted and resumed consists of several attempts.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from callbacks.guards import DivergenceGuard, StopOnSignal
from callbacks.scored_answers import ScoredAnswersCallback
from recipes.core.job import Job
from recipes.run.best import SetEarlierEvaluationsAside, describe_kept_model, warning_if_worse_than_best
from recipes.run.card import write_card
from recipes.run.checkpoints import RunCheckpoints, read_run_manifest, restore_file_record
from recipes.run.final_metrics import final_evaluation, logged_evaluation
from recipes.run.folder import MERGED_FOLDER, RunFolder
from recipes.run.headline import headline_record
from recipes.run.hub import Publisher
from recipes.run.identity import starting_weights
from recipes.run.outputs import GrowingFiles
from recipes.run.patches import patch_for_run
from recipes.run.progress import Progress, say_comparison
from recipes.run.pushing import PushDuringTraining
from recipes.run.resume import ResumePoint
from recipes.run.trackers import Outcome, Trackers
from recipes.run.weights import count_trained_values, weights_problem
from recipes.storage.files import read_fingerprints
from recipes.storage.written import name_beside_input
from recipes.task.eval_data import store_eval_data
from recipes.task.held_out_rows import held_out_file, store_split
from trainers.runtime.console import is_main_process, notice, say
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import write_json
from trainers.runtime.processes import on_main_process, wait_for_all

Metrics = dict[str, Any]
_UNSCORED_ANSWERS = "unscored_answers.jsonl"


class Attempt:
    """Call `resume`, and then `train` and `save` inside `closing`. Until `resume`, the folder is left unchanged."""

    def __init__(self, trainer: Trainer, job: Job, folder: RunFolder, start: ResumePoint) -> None:
        """Set up the run's progress output, trackers and signal handling, and patch `trainer` to use them."""
        self.trainer = trainer
        self.job = job
        self.folder = folder
        self.start = start

        self.progress = Progress(job, trainer)
        self.growing_files = GrowingFiles(folder.files, trainer)
        self.trackers = Trackers(trainer)
        self.stopper = StopOnSignal()
        self._tracker_ids: dict[str, str] = {}
        self._outcome: Outcome = "failed"
        patch_for_run(trainer, folder, self.progress, self.trackers)

    def resume(self, publisher: Publisher | None) -> None:
        """Prepare the folder, and restore the state that the starting checkpoint holds beyond Trainer's own."""
        on_main_process(self._clean_folder)
        on_main_process(self._describe_run_in_folder)
        self._tracker_ids = on_main_process(self._open_trackers)
        self._restore_from_checkpoint()
        self._add_callbacks(publisher)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """However the attempt ends, restore the signal handlers, close the trackers and record the log files."""
        try:
            yield
        finally:
            self.stopper.restore_handlers()
            self.trackers.close(self._outcome)
            if is_main_process():
                self.growing_files.record()

    def train(self) -> Metrics:
        """Train to the last step and return Trainer's metrics. After a signal, save a checkpoint and exit instead."""
        trainer = self.trainer
        checkpoint = self.start.checkpoint
        if checkpoint:
            say(f"Resuming from {checkpoint}")
        wants_baseline = self.job.settings.given.get("eval_on_start", True)
        trainer.args.eval_on_start = bool(self.job.data.eval and wants_baseline and not checkpoint)
        self._let_scorers_fail_after_saving()

        metrics = trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None).metrics

        if self.stopper.received:
            self._outcome = "stopped"
            command = (
                "the same command without --overwrite_output_dir"
                if self.start.overwrites_folder
                else "the same command"
            )
            say(f"Stopped at step {trainer.state.global_step}, with a checkpoint. Run {command} to resume.")
            wait_for_all()  # A launcher kills the other processes as soon as one exits.
            raise SystemExit(128 + self.stopper.received)
        self.stopper.catch_signals()  # From here on, the best response to a signal is to finish saving.
        return metrics

    def save(self, train_metrics: Metrics) -> None:
        """Save the model with its metrics and model card, and print how it compares with the model before training."""
        after = final_evaluation(self.trainer, self.job, self.progress.evaluated_step)
        before = logged_evaluation(self.trainer.state, step=0)

        # The result is written to a staging folder first, so that a kill never leaves half of it in place.
        staging = self.folder.staging
        on_main_process(lambda: shutil.rmtree(staging, ignore_errors=True))
        self.trainer.save_model(str(staging))  # All processes call this, to gather a sharded model together.
        on_main_process(lambda: self._complete_result(train_metrics, before, after))
        self._print_summary(before, after)

        for callback in self._scoring_callbacks():
            if callback.failure:
                raise RunFailure(on_main_process(partial(self._keep_unscored_answers, callback)))
        self._outcome = "finished"

    @property
    def late_signal(self) -> int | None:
        """The number of a signal that came after the last step, and so stopped nothing."""
        return self.stopper.last_signal

    # Resuming.

    def _clean_folder(self) -> None:
        """Remove what earlier attempts left unfinished or damaged, or with --overwrite_output_dir, their whole run."""
        folder = self.folder
        start = self.start
        folder.files.discard_unfinished()
        folder.files.discard(_UNSCORED_ANSWERS)
        restore_file_record(folder, [start.checkpoint_manifest["identity"]] if start.checkpoint_manifest else [])
        if start.overwrites_folder:
            folder.clear()
        for checkpoint in set(start.damaged_checkpoints) & set(folder.own_checkpoints()):
            if read_run_manifest(checkpoint):  # It was complete once, so what is left of it may be worth having.
                folder.files.set_aside([checkpoint.name])
            folder.files.discard(checkpoint.name)

    def _describe_run_in_folder(self) -> None:
        """Write all that a later command needs to resume the run: its state, its settings and its held-out rows."""
        folder = self.folder
        job = self.job

        base = Path(job.models.source.base)
        adapts_local_model = job.settings.model.use_peft and base.is_absolute()
        folder.keep_copy_of_base(base if adapts_local_model else None)

        if not self.start.checkpoint:  # Any list of held-out rows is from a run that this one replaces.
            held_out_file(folder.path).unlink(missing_ok=True)
        store_split(folder.path, job.data.prompt_split)
        store_eval_data(folder.path, job.settings, job.models.source, job.data)
        folder.write_state(replace(self.start.state, headline=headline_record(job)))

        run_yaml = job.settings.to_yaml(starting_weights(self.start.state.identity))
        folder.files.write("run.yaml", run_yaml)
        # While the user's own config is called run.yaml, the run's is written under another name.
        has_usual_name = (folder.path / "run.yaml").read_bytes() == run_yaml.encode()
        if has_usual_name:
            folder.files.discard(name_beside_input("run.yaml"))

        self._write_data_report()
        self.growing_files.begin()

    def _open_trackers(self) -> dict[str, str]:
        """Start or continue the run in each experiment tracker, and return its id in each."""
        ids = self.trackers.open(self.start.state.trackers, self.start.checkpoint_manifest.get("step", 0))
        self.folder.update_state(trackers=ids)
        return ids

    def _restore_from_checkpoint(self) -> None:
        """Restore what Trainer doesn't: a stream's position, the prompts trained on, and the running totals."""
        start = self.start
        split = self.job.data.main
        if start.checkpoint_manifest and not self.trainer.args.ignore_data_skip:  # a stream's position
            split.load_state_dict(
                start.checkpoint_manifest, self.job.examples_consumed(start.checkpoint_manifest["step"])
            )
        if start.checkpoint:  # The prompts trained on so far. They may have left the data, or be behind in a stream.
            split.add_fingerprints(read_fingerprints(start.checkpoint))
        self.progress.process_loss_sum += start.checkpoint_manifest.get("loss_sum", 0.0)
        self.progress.has_all_losses = bool(start.checkpoint_manifest) or not start.checkpoint
        # TRL's trainers log this count as num_tokens, and would start it at 0 again.
        self.trainer._total_train_tokens = start.checkpoint_manifest.get("num_tokens", 0)

    def _add_callbacks(self, publisher: Publisher | None) -> None:
        """Add the callbacks that record files, stop on a signal, complete checkpoints, detect divergence and push."""
        trainer = self.trainer
        job = self.job
        if self.start.has_other_eval_data:
            # It goes first, since the other callbacks read the earlier evaluations as training begins.
            trainer.callback_handler.callbacks.insert(0, SetEarlierEvaluationsAside())

        trainer.add_callback(self.growing_files)
        trainer.add_callback(self.stopper)
        has_new_length = self.start.checkpoint_manifest.get("steps", job.steps) != job.steps
        trainer.add_callback(RunCheckpoints(self.folder, self._checkpoint_details, has_new_length))
        # This comes after all callbacks that may ask for a checkpoint, so that it can prevent one of broken weights.
        trainer.add_callback(DivergenceGuard(lambda: float(self.progress.process_loss_sum)))
        if publisher:
            pushes_each_evaluation = job.settings.run.push_each_evaluation
            trainer.add_callback(PushDuringTraining(trainer, publisher, self.folder, pushes_each_evaluation))

    # Training.

    def _checkpoint_details(self) -> dict[str, Any]:
        """Return what the manifest of the checkpoint that is being saved records about the run."""
        job = self.job
        state = self.start.state
        on_main_process(self._write_data_report)  # A stream's report grows as it is read.
        data_position = job.data.main.state_dict(job.examples_consumed(self.trainer.state.global_step))
        return {
            "identity": state.identity,
            "steps": job.steps,
            "trackers": self._tracker_ids,
            "origin": state.origin,
            "release": state.release,
            "data_digest": state.data_digest,
            "eval_digest": job.data.eval.digest if job.data.eval else self.start.checkpoint_manifest.get("eval_digest"),
            "loss_sum": self.progress.loss_sum(),
            "num_tokens": self.trainer._total_train_tokens,
            **data_position,
        }

    def _scoring_callbacks(self) -> list[ScoredAnswersCallback]:
        callbacks = self.trainer.callback_handler.callbacks
        return [callback for callback in callbacks if isinstance(callback, ScoredAnswersCallback)]

    def _let_scorers_fail_after_saving(self) -> None:
        """Keep a scorer's failure in the last evaluation from costing the model, unless it selects which is saved."""
        best_metric = (self.trainer.args.metric_for_best_model or "").removeprefix("eval_")
        scorer_selects_model = any(metric.is_scorer and metric.name == best_metric for metric in self.job.metrics)
        for callback in self._scoring_callbacks():
            callback.defers_last_failure = not scorer_selects_model

    # Saving.

    def _complete_result(self, train_metrics: Metrics, before: Metrics, after: Metrics) -> None:
        """Check the staged weights, add the metrics and the model card, and move it all into the run's folder."""
        staging = self.folder.staging
        state = self.trainer.state
        problem = weights_problem(staging, count_trained_values(self.trainer.model))
        if problem:
            raise RunFailure(
                f"The trained model was not saved completely: {problem}. The checkpoints are kept, and the run is not "
                "marked as finished."
            )

        self._write_data_report()
        for name, metrics in (("train", train_metrics), ("eval", after), ("all", train_metrics | after)):
            if metrics:
                write_json(staging / f"{name}_results.json", metrics)
        state.save_to_json(staging / "trainer_state.json")
        write_card(staging, self.job, self.job.data.report(), state, before, after)
        self.folder.move_result_into_place(self.start.state)

    def _print_summary(self, before: Metrics, after: Metrics) -> None:
        """Print the eval metrics from before and after training, which model was kept, and where it is saved."""
        job = self.job
        say_comparison(job, before, after)
        which_model_is_kept = describe_kept_model(job.settings.training, self.trainer.state)
        if which_model_is_kept:
            say(which_model_is_kept)
        overfitting_warning = warning_if_worse_than_best(job, self.trainer.state)
        if overfitting_warning:
            notice(overfitting_warning)
        say(f"Saved to {self.folder.path}")
        if MERGED_FOLDER in self.start.state.results and not job.settings.run.merge_adapter:
            notice(
                f"{self.folder.path / MERGED_FOLDER} still has the model from before this run was extended. Pass "
                "--merge_adapter to update it."
            )

    def _keep_unscored_answers(self, callback: ScoredAnswersCallback) -> str:
        """Save the answers that a scorer failed on in the last evaluation, and return the error message."""
        folder = self.folder
        lines = [json.dumps(row) + "\n" for row in callback.prompts_and_answers]
        folder.files.write(_UNSCORED_ANSWERS, "".join(lines))

        remedy = "Score it with `recipes evaluate`."
        if read_run_manifest(folder.path / f"checkpoint-{self.trainer.state.global_step}"):
            folder.update_state(finished=False)
            remedy = "To score it, run the same command again. That won't train any further."
        saved = f"The model is saved in {folder.path}, and its answers in {_UNSCORED_ANSWERS}."
        return f"{callback.failure}\n{saved} {remedy}"

    def _write_data_report(self) -> None:
        self.folder.files.write_json("data_report.json", self.job.data.report())
