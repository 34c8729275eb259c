"""One run, from settings to the hub. It is the same for every recipe, and safe to repeat at any point."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import Trainer

from recipes.command import command
from recipes.config.flags import parse_flags
from recipes.config.help import short_help
from recipes.config.settings import resolve
from recipes.data.report import describe
from recipes.data.show import LEGEND, dump_tokens, show_record
from recipes.files import remove
from recipes.inference.record import ABOUT_FILE
from recipes.recipe import Recipe
from recipes.run.checkpoints import checkpoint_problem, manifest
from recipes.run.evaluation import evaluate_only
from recipes.run.folder import RunFolder
from recipes.run.hub import Publisher, pending_upload_message, push_result
from recipes.run.job import Job
from recipes.run.plan import plan_job
from recipes.run.progress import header
from recipes.run.resume import ResumePoint, find_resume_point, from_checkpoint
from recipes.run.training import train
from trainers.models.merging import write_merged
from trainers.models.source import find_model
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import on_main_process

_EXAMPLES_SHOWN = 3
_ONLY_IN_RUN = ("push_to_hub", "dry_run", "dump_tokens", "merge_adapter", "overwrite_output_dir")


def run(recipe: Recipe, settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> dict[str, Any]:
    """Do all that the recipe's command does, and return the metrics. Settings have the names of the flags.

    Raises `trainers.Refusal` for settings or data that can't be used, `trainers.RunFailure` for a run that can't go
    on, and `SystemExit` once a signal has stopped the run with a checkpoint.
    """
    job = plan_job(resolve(recipe, {**(settings or {}), **overrides}))
    _show(job)
    if job.settings.run.dry_run:
        return {}
    folder = RunFolder(job.settings.training.output_dir)
    if not job.settings.trains:
        return evaluate_only(job, folder)
    with folder.claimed():
        start, publisher = on_main_process(lambda: _prepare(job, folder))
        if start.state.finished:
            say(f"The run in {folder.path} is finished: there is nothing to train.")
            if job.data.eval:
                say("Its metrics are those of its own eval data; `recipes evaluate` measures it on other data.")
        else:
            train(job, folder, start, publisher)
        return on_main_process(lambda: _deliver(job, folder, publisher))


def build_trainer(recipe: Recipe, settings: Mapping[str, Any] | None = None, /, **overrides: Any) -> Trainer:
    resolved = resolve(recipe, {**(settings or {}), **overrides})
    if name := next((name for name in _ONLY_IN_RUN if resolved.get(name)), None):
        raise Refusal(f"{name} has no effect on the trainer that build() returns. Use recipes.run.run for a whole run.")
    return plan_job(resolved).make_trainer()


def run_command(recipe: Recipe, argv: Sequence[str] | None) -> None:
    with command():
        run(recipe, parse_flags(recipe.dataclasses, argv, short_help(recipe)))


def _show(job: Job) -> None:
    options, split = job.settings.run, job.data.train or job.data.eval
    assert split is not None
    say(header(job))
    say(describe(job.data.report()))
    if path := options.dump_tokens:
        if any(Path(file).resolve() == Path(path).resolve() for file in job.data.files):
            raise Refusal(f"--dump_tokens would replace the data in {path}. Name another file.")
        needed = job.steps * job.examples_per_step if job.data.stream else None  # a stream may have no end
        on_main_process(lambda: dump_tokens(split.records(needed), path))
    if options.dry_run:
        say(f"\n{LEGEND}")
        for number, record in enumerate(islice(split.records(), _EXAMPLES_SHOWN), 1):
            say(f"\nExample {number}")
            say(show_record(record, job.tokenizer), is_safe=True)


def _prepare(job: Job, folder: RunFolder) -> tuple[ResumePoint, Publisher | None]:
    start, get = find_resume_point(folder, job), job.settings.get
    if not get("push_to_hub"):
        return start, None
    name = get("hub_model_id") or folder.path.resolve().name
    publisher = Publisher(name, get("hub_revision"), get("hub_private_repo") is not False, get("hub_token"))
    repo_id, revision = start.state.pushed_to or ("", None)
    if name in (repo_id, repo_id.partition("/")[2]) and revision == publisher.revision:
        return start, None
    try:
        publisher.check()
    except RunFailure as error:
        raise RunFailure(pending_upload_message(error, folder)) if start.state.finished else error from None
    start.state.hub = publisher.target
    if start.state.finished:
        folder.write_state(start.state)
    elif not (start.checkpoint or start.clears) and get("hub_strategy") in ("checkpoint", "all_checkpoints"):
        _resume_from_hub(job, folder, start, publisher)
    return start, publisher


def _resume_from_hub(job: Job, folder: RunFolder, start: ResumePoint, publisher: Publisher) -> None:
    try:
        if (fetched := publisher.fetch_checkpoint(folder.staging)) is None:
            return
        if problem := checkpoint_problem(fetched, may_be_stock=False):
            notice(f"passing over the checkpoint in {publisher.repo_id}: {problem}")
            return
        try:
            from_checkpoint(start, fetched, job)
        except Refusal as error:
            message = str(error).replace(str(fetched), f"The checkpoint in {publisher.repo_id}")
            raise Refusal(message.replace("--output_dir", "--hub_model_id")) from None
        start.checkpoint = folder.path / f"checkpoint-{(manifest(fetched) or {})['step']}"
        start.damaged = [path for path in start.damaged if path != start.checkpoint]
        remove(start.checkpoint)
        fetched.rename(start.checkpoint)
    finally:
        remove(folder.staging)


def _deliver(job: Job, folder: RunFolder, publisher: Publisher | None) -> dict[str, Any]:
    """What follows the final save, and may be all that is left to do."""
    state = folder.state()
    assert state is not None
    merged = folder.path / "merged"
    if job.settings.run.merge_adapter and not merged.exists():
        state.results = sorted({*state.results, merged.name})
        folder.write_state(state)
        origin = find_model(str(folder.path), None, job.origin.trust_remote_code, job.origin.cache_dir)
        write_merged(origin, merged, job.settings.model, ABOUT_FILE)
    elif job.settings.run.merge_adapter and merged.name not in state.results:
        notice(f"{merged} was not written by this run, and is left as it is")
    if publisher:
        push_result(publisher, folder, state)
    results = folder.path / "all_results.json"
    return json.loads(results.read_text()) if results.is_file() else {}
