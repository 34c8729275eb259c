"""Show what a run is about to do. A dry run does only this."""

from itertools import islice
from typing import Any

from recipes.core.job import Job
from recipes.data.report import format_data_report
from recipes.data.show import LEGEND, record_as_marked_text, records_as_json_lines
from recipes.run.capacity import saving_by_grouping
from recipes.run.headline import digest_of_scored_rows
from recipes.run.progress import header
from recipes.run.push_size import describe_hub_storage
from recipes.storage.outputs import OutputFile
from trainers.runtime.console import notice, say
from trainers.runtime.processes import on_main_process

_EXAMPLES_SHOWN = 3
_SAVING_WORTH_MENTIONING = 1.5


def show_plan(job: Job) -> None:
    """Print the run's header and its data report. Also write --dump_tokens, and print a dry run's examples."""
    say(header(job))
    say(format_data_report(job.data.report()))
    if job.settings.training.push_to_hub and job.steps:
        say(describe_hub_storage(job))
    if job.settings.run.dump_tokens:
        _dump_tokens(job, job.settings.run.dump_tokens)
    if job.settings.run.dry_run:
        _suggest_grouping_by_prompt(job)
        _show_examples(job)


def dry_run_result(job: Job) -> dict[str, Any]:
    """Return what `run` returns for a dry run. A sweep compares its trials by it before it trains any."""
    settings = job.settings.all_values()
    del settings["hold_out_like"]  # `eval_digest` shows its effect, whichever run it names.
    return {
        "settings": settings,
        "steps": job.steps,
        "eval_digest": job.data.eval.digest if job.data.eval else None,
        "eval_rows_digest": digest_of_scored_rows(job),
        "metrics": {metric.name: metric._asdict() for metric in job.metrics if metric.is_evaluated},
    }


def _dump_tokens(job: Job, path: str) -> None:
    """Write the examples that the run would train on to `path`, as JSON Lines (--dump_tokens)."""
    output = OutputFile("--dump_tokens", path, ("input_ids", "prompt_ids"), job.data.files)

    def write() -> None:
        records = job.data.main.records_of_run(job.examples_consumed(job.steps))
        output.write(records_as_json_lines(records))

    on_main_process(write)


def _suggest_grouping_by_prompt(job: Job) -> None:
    split = job.data.train
    if not split or job.why_no_fast_path or split.format.train_sampling_strategy == "group_by_prompt":
        return
    saving = saving_by_grouping(split, job.settings.training)
    if saving >= _SAVING_WORTH_MENTIONING:
        notice(
            "Many rows have the same prompt. With --train_sampling_strategy group_by_prompt, training would process "
            f"{saving:.1f} times fewer tokens. Continuing without that grouping."
        )


def _show_examples(job: Job) -> None:
    """Print the first few examples, with their trained tokens marked."""
    split = job.data.main
    say(f"\n{LEGEND}")
    for number, record in enumerate(islice(split.records(), _EXAMPLES_SHOWN), 1):
        say(f"\nExample {number}")
        say(record_as_marked_text(record, split.format), is_safe=True)
