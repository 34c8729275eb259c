"""One run, from settings to the hub. It is the same for every recipe, and safe to repeat at any point."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from transformers import Trainer, TrainerCallback

from recipes.config.command import command
from recipes.config.flags import parse_flags
from recipes.core.job import Job
from recipes.core.recipe import Recipe
from recipes.data.report import describe
from recipes.data.show import LEGEND, dumped_lines, show_record
from recipes.inference.held_out_rows import store_split
from recipes.run.building import make_trainer
from recipes.run.capacity import saving_by_grouping
from recipes.run.failures import failures_explained, halves_removed
from recipes.run.folder import MERGED, RunFolder
from recipes.run.hub import Publisher, carried_over, pending_upload_message, push_result, refuse_public_logs
from recipes.run.outputs import folder_of
from recipes.run.plan import plan_job
from recipes.run.progress import header
from recipes.run.push_size import expected_model_files, storage_sentence
from recipes.run.resume import ResumePoint, find_resume_point, find_saved_run, resume_from_hub
from recipes.run.training import Attempt
from recipes.run.weights import weights_problem
from recipes.storage.files import RECORD_FILES, full_disk_explained, scratch
from recipes.storage.outputs import OutputFile
from trainers.models.merging import write_merged
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import on_main_process
from trainers.runtime.sharding import whole_models

_EXAMPLES_SHOWN = 3
_ONLY_IN_RUN = (
    "push_to_hub", "dry_run", "dump_tokens", "merge_adapter", "overwrite_output_dir", "resume_with_changed_data",
)  # fmt: skip


class FinishedDespiteSignal(SystemExit):
    """A signal came after the last step. The run has finished, and a program that has more to do should stop now."""


def run(recipe: Recipe, settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> dict[str, Any]:
    """Do all that the recipe's command does, and return the metrics. Settings have the names of the flags.

    Data may also be a list of rows, a DataFrame or a Dataset, a scorer a function, and `callbacks` go to the trainer.
    Raises `trainers.Refusal` for settings or data that can't be used, `trainers.RunFailure` for a run that can't go
    on, and `SystemExit` after a signal, once the run has saved a checkpoint or its result.
    """
    values, callbacks = _apart_from_callbacks({**(settings or {}), **overrides})

    def planned() -> Job:
        return replace(plan_job(recipe, recipe.resolve(values, find_saved_run)), callbacks=callbacks)

    job = planned()
    _show(job)
    if job.settings.run.dry_run:
        return _plan_of(job)
    folder = folder_of(job)
    if not job.settings.training.do_train:
        with failures_explained(folder):
            return Attempt(recipe, job, folder).evaluate()
    with folder.claimed():
        start, publisher = on_main_process(lambda: _prepare(job, folder))
        if start.plans_again:
            job = planned()
            start, publisher = on_main_process(lambda: _prepare(job, folder))
        if start.learning_rate:
            job = replace(job, settings=job.settings.with_picks(learning_rate=start.learning_rate))
        late_signal = None
        if not start.state.finished:
            with failures_explained(folder), halves_removed(folder):
                late_signal = Attempt(recipe, job, folder).train(start, publisher)
        else:
            say(f"The run in {folder.path} is finished: there is nothing to train.")
            if job.data.eval:
                say("Its metrics are those of its own eval data; `recipes evaluate` measures it on other data.")
        metrics = on_main_process(lambda: _deliver(job, folder, publisher))
    if late_signal:
        raise FinishedDespiteSignal(128 + late_signal)
    return metrics


def entry_points(recipe: Recipe) -> tuple[Callable[..., Trainer], Callable[..., None]]:
    """A recipe's `build` and `main`."""
    return partial(build_trainer, recipe), partial(run_command, recipe)


def build_trainer(recipe: Recipe, settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> Trainer:
    """The trainer, ready to train. Settings have the names of the flags."""
    values, callbacks = _apart_from_callbacks({**(settings or {}), **overrides})
    resolved = recipe.resolve(values)
    for name in filter(resolved.given.get, _ONLY_IN_RUN):
        raise Refusal(f"{name} has no effect on the trainer that build() returns. Use recipes.run.run for a whole run.")
    job = replace(plan_job(recipe, resolved), callbacks=callbacks)
    if job.stock_reason and resolved.run.compact != "off":  # a run has this in its header
        notice(f"using the stock forward, because {job.stock_reason}")
    return make_trainer(recipe, job)


def run_command(recipe: Recipe, argv: Sequence[str] | None = None) -> None:
    with command(), suppress(FinishedDespiteSignal):  # the command has nothing more to do, so it has succeeded
        argv = sys.argv[1:] if argv is None else argv
        run(recipe, parse_flags(recipe.dataclasses, argv or ["--help"], recipe.short_help()))


def _apart_from_callbacks(values: dict[str, Any]) -> tuple[dict[str, Any], list[TrainerCallback]]:
    callbacks = values.pop("callbacks", None) or []
    if not isinstance(callbacks, list | tuple):
        raise Refusal("callbacks takes a list of TrainerCallback.")
    return values, list(callbacks)


def _plan_of(job: Job) -> dict[str, Any]:
    """What a dry run returns."""
    settings = job.settings.everything()
    del settings["hold_out_like"]  # `eval_digest` shows its effect, whichever run it names
    return {
        "settings": settings,
        "steps": job.steps,
        "eval_digest": job.data.eval.digest if job.data.eval else None,
        "metrics": {metric.name: metric._asdict() for metric in job.metrics if metric.is_evaluated},
    }


def _show(job: Job) -> None:
    options, split = job.settings.run, job.data.main
    say(header(job))
    say(describe(job.data.report()))
    if job.settings.training.push_to_hub and job.steps:
        say(storage_sentence(job))
    if options.dump_tokens:
        output = OutputFile("--dump_tokens", options.dump_tokens, ("input_ids", "prompt_ids"), job.data.files)
        on_main_process(lambda: output.write(dumped_lines(split.records_of_run(job.examples_before(job.steps)))))
    if options.dry_run:
        could_group = (
            not job.stock_reason and job.data.train and split.format.train_sampling_strategy != "group_by_prompt"
        )
        saving = saving_by_grouping(split, job.settings.training.per_device_train_batch_size) if could_group else 1
        if saving >= 1.5:
            notice(f"prompts repeat: --train_sampling_strategy group_by_prompt runs {saving:.1f} times fewer tokens")
        say(f"\n{LEGEND}")
        for number, record in enumerate(islice(split.records(), _EXAMPLES_SHOWN), 1):
            say(f"\nExample {number}")
            say(show_record(record, split.format), is_safe=True)


def _prepare(job: Job, folder: RunFolder) -> tuple[ResumePoint, Publisher | None]:
    start, args = find_resume_point(folder, job), job.settings.training
    folder.upgrade()
    if start.state.finished:  # any other run does this as it begins
        store_split(folder.path, job.data.prompt_split)
    if not start.state.finished:
        refuse_public_logs(args)
    if not args.push_to_hub:
        return start, None
    publisher = Publisher(args, job.settings.run, folder, carried_over(start.state.hub))
    repo_id, revision = start.state.pushed_to or ("", None)
    if publisher.repo_id in (repo_id, repo_id.partition("/")[2]) and revision == publisher.revision:
        return start, None
    try:
        publisher.check(start.state.results if start.state.finished else expected_model_files(job))
    except RunFailure as error:
        raise RunFailure(pending_upload_message(error, folder)) if start.state.finished else error from None
    start = replace(start, state=replace(start.state, hub=publisher.target))
    if start.state.finished:
        folder.write_state(start.state)
    elif not (start.checkpoint or start.clears) and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        start = resume_from_hub(start, publisher, folder, job)
    return start, publisher


def _deliver(job: Job, folder: RunFolder, publisher: Publisher | None) -> dict[str, Any]:
    """What follows the final save, and may be all that is left to do."""
    state = folder.state()
    assert state is not None
    merged = folder.path / MERGED
    if job.settings.run.merge_adapter and (MERGED not in state.results or weights_problem(merged)):
        adapter = job.models.find(str(folder.path))
        with full_disk_explained("the merged model", folder.path), scratch(folder.staging), whole_models():
            closeness = write_merged(adapter, folder.staging, job.settings.model, RECORD_FILES)
            folder.adopt_model(MERGED)
        folder.update_state(results=sorted({*state.results, MERGED}))
        say(f"Merged into {merged}. {closeness}")
    if publisher:
        push_result(publisher, folder, state)
    results = folder.path / "all_results.json"
    try:
        return json.loads(results.read_bytes())
    except (OSError, ValueError):  # it is the user's to remove or edit
        return {}
