"""Tell the user how a resumed run will differ from one that was never interrupted."""

from pathlib import Path

from recipes.compat.settings import changes_on_resuming
from recipes.core.job import Job
from trainers.batching.samplers import generation_batch
from trainers.runtime.console import notice


def notice_release_changes(checkpoint_release: str, job: Job) -> None:
    """Mention each correction since the checkpoint's release that can change the run's remaining steps."""
    for change in changes_on_resuming(checkpoint_release, job.settings.given_or_chosen):
        notice(change)


def notice_new_length(earlier_steps: int, steps: int) -> None:
    """Mention it if the run's total number of steps has changed since its checkpoint was saved."""
    if steps > earlier_steps:
        notice(
            f"This command is lengthening the run to {steps} steps. From here on, the learning rate follows the "
            "longer schedule."
        )
    elif steps < earlier_steps:
        notice(
            f"This command is shortening the run to {steps} steps. From here on, the learning rate follows the "
            "shorter schedule."
        )


def notice_if_inexact(checkpoint: Path, step: int, job: Job) -> None:
    """Mention why resuming from the checkpoint won't give an uninterrupted run's exact weights, if it won't."""
    reasons = _reasons_for_inexact_resume(checkpoint, step, job)
    if reasons:
        notice(
            f"The result won't match an uninterrupted run bit for bit, because {'; '.join(reasons)}. Resuming anyway."
        )


def _reasons_for_inexact_resume(checkpoint: Path, step: int, job: Job) -> list[str]:
    """Return each reason why resuming at `step` won't give an uninterrupted run's exact weights."""
    args = job.settings.training
    reasons = []

    # A trainer that samples its answers uses each batch of them for several micro-batches.
    _, micro_batches_per_generation = generation_batch(args)
    micro_batches_done = step * args.gradient_accumulation_steps
    has_unused_answers = micro_batches_done % micro_batches_per_generation != 0
    if has_unused_answers and not any(checkpoint.glob("rollouts_*")):
        reasons.append("the checkpoint lacks the sampled answers that were still to be trained on")

    if not any(checkpoint.glob("rng_state*")):
        reasons.append("--save_only_model saved no optimizer state")
    if args.ignore_data_skip:
        reasons.append("--ignore_data_skip reads the epoch again from its start")
    if args.auto_find_batch_size:
        reasons.append("--auto_find_batch_size may find another batch size")
    if args.train_sampling_strategy == "group_by_length":
        reasons.append("grouping by length puts the rows in another order")
    if args.device.type != "cpu" and not args.full_determinism:
        reasons.append("GPU kernels may add numbers in another order")

    for hooks in job.hooks:
        recipes_reason = hooks.inexact_resume(job.settings)
        if recipes_reason:
            reasons.append(recipes_reason)
    return reasons
