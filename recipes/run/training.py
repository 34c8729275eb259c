"""Train from a `ResumePoint` to a saved result, under the guards, or only evaluate."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.integrations import TensorBoardCallback

from callbacks.guards import DivergenceGuard, StopOnSignal
from callbacks.samples import AnswersCallback
from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.inference.held_out_rows import held_out_file, store_split
from recipes.run.best import SetEarlierEvaluationsAside, kept_sentence, kept_step, worse_than_best
from recipes.run.building import make_trainer
from recipes.run.card import write_card
from recipes.run.checkpoints import RunCheckpoints, manifest, recall_unrecorded
from recipes.run.folder import MERGED, RunFolder
from recipes.run.hub import Publisher
from recipes.run.identity import starting_weights
from recipes.run.outputs import GrowingFiles
from recipes.run.progress import Progress, say_comparison
from recipes.run.pushing import PushDuringTraining
from recipes.run.resume import ResumePoint
from recipes.run.trackers import Outcome, Trackers
from recipes.run.weights import trained_size, weights_problem
from recipes.storage.files import read_fingerprints
from recipes.storage.written import beside_input
from trainers.runtime.console import is_main_process, notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.files import write_json
from trainers.runtime.processes import on_main_process, wait_for_all

_UNSCORED = "unscored_answers.jsonl"


class Attempt:
    """One call of a recipe's command. Making it loads the weights, and changes nothing in the folder."""

    def __init__(self, recipe: Recipe, job: Job, folder: RunFolder) -> None:
        self.job, self.folder = job, folder
        self.trainer = make_trainer(recipe, job)
        self.trainer.create_model_card = lambda *_, **__: None  # TRL would write over the run's at each checkpoint
        self.progress = Progress(job, self.trainer)
        self.growing = GrowingFiles(folder.files, self.trainer)
        self.trackers = Trackers(self.trainer)

    def train(self, start: ResumePoint, publisher: Publisher | None) -> int | None:
        """Train and save the result. Returns a signal that came after the last step, and so stopped nothing."""
        trainer, job = self.trainer, self.job
        tracker_ids = on_main_process(lambda: self._begin(start))
        trainer.add_callback(self.growing)
        stopper = self._add_guards(start, tracker_ids)
        if publisher:
            each_evaluation = job.settings.run.push_each_evaluation
            trainer.add_callback(PushDuringTraining(trainer, publisher, self.folder, each_evaluation))
        if start.checkpoint:
            say(f"Resuming from {start.checkpoint}")
        wants_baseline = job.settings.given.get("eval_on_start", True)
        trainer.args.eval_on_start = bool(job.data.eval and wants_baseline and not start.checkpoint)
        scorers = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, AnswersCallback)]
        best = (trainer.args.metric_for_best_model or "").removeprefix("eval_")
        for callback in scorers:
            callback.defers_last_failure = not any(metric.is_scorer and metric.name == best for metric in job.metrics)
        outcome: Outcome = "failed"
        try:
            trained = trainer.train(resume_from_checkpoint=start.checkpoint and str(start.checkpoint)).metrics
            if stopper.received:
                outcome = "stopped"
                again = "the same command without --overwrite_output_dir" if start.clears else "the same command"
                say(f"Stopped at step {trainer.state.global_step}, with a checkpoint. Run {again} to resume.")
                wait_for_all()  # a launcher ends the others once one exits
                raise SystemExit(128 + stopper.received)
            stopper.catch_signals()  # training is done, so the best answer to a signal is to finish
            self._save_result(start, trained)
            for callback in filter(lambda callback: callback.failure, scorers):
                raise RunFailure(on_main_process(partial(self._keep_unscored, callback)))
            outcome = "finished"
        finally:
            stopper.restore_handlers()
            self.trackers.close(outcome)
            if is_main_process():
                self.growing.record()
        return stopper.pending

    def evaluate(self) -> dict[str, Any]:
        """`--do_eval` without training. In the folder of a run it adds a file, and replaces none."""
        trainer, folder = self.trainer, self.folder
        if self.job.settings.loading.load_states_in_eval_from_model_path:
            state_file = Path(self.job.models.source.name, "trainer_state.json")
            if not state_file.is_file():
                raise Refusal(f"{state_file} is missing. Name a checkpoint with --model_name_or_path.")
            trainer.state = TrainerState.load_from_json(state_file)
            trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        on_main_process(self.growing.begin)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # it would write to the working directory
                callback.logging_dir = callback.logging_dir or str(folder.path / "runs" / "evaluation")
        metrics = self._final_evaluation() | {"step": trainer.state.global_step}
        self.trackers.close("finished")
        is_a_run = folder.state() is not None or folder.checkpoints()
        names = [f"eval_results_step{metrics['step']}.json"] if is_a_run else ["eval_results.json", "all_results.json"]
        if trainer.is_world_process_zero():
            self.growing.record()
            for name in names:
                folder.files.write_json(name, metrics)
            if not is_a_run and not folder.foreign_files():
                with folder.files.writing("trainer_state.json") as path:
                    trainer.state.save_to_json(path)
        say_comparison(self.job, {}, metrics)
        say(f"Saved to {folder.path / names[0]}")
        return metrics

    def _begin(self, start: ResumePoint) -> dict[str, str]:
        """Only now, with nothing left to refuse, does the folder change. Returns the run's ids in the trackers."""
        folder, files = self.folder, self.folder.files
        files.discard_unfinished()
        files.discard(_UNSCORED)
        recall_unrecorded(folder, [start.details["identity"]] if start.details else [])
        if start.clears:
            folder.clear()
        for checkpoint in set(start.damaged) & set(folder.own_checkpoints()):
            if manifest(checkpoint):  # what is left of it may be worth having
                files.set_aside([checkpoint.name])
            files.discard(checkpoint.name)
        base = Path(self.job.models.source.base)
        folder.keep_base(base if self.job.settings.model.use_peft and base.is_absolute() else None)
        if not start.checkpoint:
            held_out_file(folder.path).unlink(missing_ok=True)  # of a run that this one replaces
        store_split(folder.path, self.job.data.prompt_split)
        folder.write_state(start.state)
        settings = self.job.settings.to_yaml(starting_weights(start.state.identity))
        files.write("run.yaml", settings)
        if (folder.path / "run.yaml").read_bytes() == settings.encode():
            files.discard(beside_input("run.yaml"))
        self._write_report()
        self.growing.begin()
        ids = self.trackers.open(start.state.trackers, start.details.get("step", 0))
        folder.update_state(trackers=ids)
        return ids

    def _add_guards(self, start: ResumePoint, tracker_ids: dict[str, str]) -> StopOnSignal:
        trainer, job, split = self.trainer, self.job, self.job.data.main
        if start.details and not trainer.args.ignore_data_skip:
            split.load_state_dict(start.details, job.examples_before(start.details["step"]))
        if start.checkpoint:  # its rows may since have left the data, and a stream doesn't read them again
            split.add_fingerprints(read_fingerprints(start.checkpoint))
        if start.has_other_eval_data:
            # It goes first, since the other callbacks read the earlier evaluations as training begins.
            trainer.callback_handler.callbacks.insert(0, SetEarlierEvaluationsAside())
        eval_digest = job.data.eval.digest if job.data.eval else start.details.get("eval_digest")
        self.progress.own_loss += start.details.get("loss_sum", 0.0)

        def describe() -> dict[str, Any]:
            on_main_process(self._write_report)
            run = {"identity": start.state.identity, "steps": job.steps, "trackers": tracker_ids}
            run |= {"origin": start.state.origin, "release": start.state.release}
            run |= {"data_digest": start.state.data_digest, "eval_digest": eval_digest}
            position = split.state_dict(job.examples_before(trainer.state.global_step))
            return run | {"loss_sum": self.progress.loss_sum()} | position

        stopper = StopOnSignal()
        keeper = RunCheckpoints(trainer, self.folder, describe, start.details.get("steps", job.steps) != job.steps)
        # The divergence guard is last, so that it sees whether the others ask for a save.
        for callback in (stopper, keeper, DivergenceGuard(lambda: float(self.progress.own_loss))):
            trainer.add_callback(callback)
        return stopper

    def _keep_unscored(self, callback: AnswersCallback) -> str:
        """After a scorer has failed at the last evaluation. Returns what the user is told."""
        folder, decode = self.folder, self.job.models.tokenizer.decode
        rows = zip(callback.prompts, callback.answers, strict=True)
        lines = (json.dumps({"prompt": decode(prompt), "answer": decode(ids)}) + "\n" for prompt, (ids, _) in rows)
        folder.files.write(_UNSCORED, "".join(lines))
        remedy = "Score it with `recipes evaluate`."
        if manifest(folder.path / f"checkpoint-{self.trainer.state.global_step}"):
            folder.update_state(finished=False)
            remedy = "Run the same command again, which trains no further, to score it."
        return f"{callback.failure}\nThe model is saved in {folder.path}, and its answers in {_UNSCORED}. {remedy}"

    def _write_report(self) -> None:
        self.folder.files.write_json("data_report.json", self.job.data.report())

    def _final_evaluation(self) -> dict[str, Any]:
        """Of the weights that are saved. The schedule's last evaluation serves, where it saw those."""
        if not self.job.data.eval:
            return {}
        args, state = self.trainer.args, self.trainer.state
        # Evaluating the best checkpoint again would log its values at the last step.
        is_best = args.do_train and args.load_best_model_at_end and state.best_model_checkpoint
        is_logged = is_best or self.progress.evaluated_step == state.global_step
        metrics = (is_logged and _evaluation_at(state, kept_step(args, state))) or self.trainer.evaluate()
        metrics |= {
            f"eval_{metric.alias}": metrics[f"eval_{metric.name}"] for metric in self.job.metrics if metric.alias
        }
        return metrics | {"eval_samples": self.job.data.eval.counts.examples}

    def _save_result(self, start: ResumePoint, trained: dict[str, Any]) -> None:
        trainer, job, folder = self.trainer, self.job, self.folder
        if start.details or not start.checkpoint:  # Trainer's own covers only the steps since resuming
            trained["train_loss"] = self.progress.loss_sum() / trainer.state.global_step
        after, before = self._final_evaluation(), _evaluation_at(trainer.state, 0)
        on_main_process(lambda: shutil.rmtree(folder.staging, ignore_errors=True))
        trainer.save_model(str(folder.staging))  # on all processes, which gather a sharded model together

        def finish() -> None:
            problem = weights_problem(folder.staging, trained_size(trainer.model))
            if problem:
                raise RunFailure(
                    f"The result was not saved whole: {problem}. The checkpoints are kept, and the run isn't finished."
                )
            self._write_report()
            for name, results in (("train", trained), ("eval", after), ("all", trained | after)):
                if results:
                    write_json(folder.staging / f"{name}_results.json", results)
            trainer.state.save_to_json(folder.staging / "trainer_state.json")
            write_card(folder.staging, job, job.data.report(), trainer.state, before, after)
            folder.adopt_staged(start.state)

        on_main_process(finish)
        say_comparison(job, before, after)
        kept, worse = kept_sentence(job.settings.training, trainer.state), worse_than_best(job, trainer.state)
        if kept:
            say(kept)
        if worse:
            notice(worse)
        say(f"Saved to {folder.path}")
        if MERGED in start.state.results and not job.settings.run.merge_adapter:
            notice(f"{folder.path / MERGED} still holds the earlier, shorter run's model; --merge_adapter renews it")


def _evaluation_at(state: TrainerState, step: int) -> dict[str, Any]:
    entries = [entry for entry in state.log_history if entry["step"] == step and "eval_runtime" in entry]
    return {name: value for name, value in entries[-1].items() if name != "step"} if entries else {}
