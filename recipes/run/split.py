"""Decide which rows a run holds out for evaluation, with --eval_fraction or --eval_rows.

A resumed run keeps the rows that it has held out so far. A new run holds out the same rows as the run that
--hold_out_like names, or else as the run that trained its model. Any other run splits the data by its own seed.
A classifier never holds out a prompt that an earlier stage has trained its model on.
"""

from collections import Counter
from pathlib import Path

from recipes.compat.prompts import FirstTurnSplit, splits_by_first_turn
from recipes.config.settings import Settings
from recipes.data.holding_out import HeldOutShare
from recipes.data.selection import PromptSplit, Selection
from recipes.run.folder import RunFolder
from recipes.storage.files import read_fingerprints, read_run_fingerprints
from recipes.task.held_out_rows import (
    ListedSplit,
    TrainedRun,
    holding_out_only,
    partition_held_out_rows,
    split_key,
    stored_split,
    without_trained_rows,
)
from trainers.batching.samplers import data_seed
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


def split_of_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit:
    """Return the split that says which of `rows` the run holds out for evaluation."""
    if settings.saved_settings:
        return _split_of_resumed_run(settings, rows, share)
    split = _split_of_new_run(settings, rows, share)
    must_have_these_rows = settings.run.hold_out_like or share.fold
    if must_have_these_rows or not rows.can_read_in_advance:
        return split
    return _checked_against_earlier_stages(settings, split)


def without_needless_hold_out_like(settings: Settings, split: PromptSplit | None) -> Settings:
    """Return the settings without --hold_out_like, if the run would hold out the same rows without that flag.

    The run's run.yaml then doesn't depend on the other run's folder.
    """
    if not settings.run.hold_out_like:
        return settings
    if type(split) is not PromptSplit:  # A subclass has a list of rows or an older rule, which a seed can't replace.
        return settings
    has_own_seed = split.share.seed == data_seed(settings.training)
    if has_own_seed and _split_of_earlier_stage(settings, split.rows, split.share) is None:
        return settings.with_chosen(hold_out_like=None)
    return settings


def _split_of_resumed_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit:
    """Return the split that a resumed run has used so far, and never hold out a row that it has trained on."""
    folder = Path(settings.training.output_dir).expanduser()
    split: PromptSplit | None = stored_split(folder, rows, share)
    older_rule = None  # how the rows were split, if an older release started the run
    if splits_by_first_turn(settings.origin.release):
        older_rule = FirstTurnSplit(rows, share, folder, vars(settings.data))
    if split is None:
        split = ListedSplit.of(older_rule) if older_rule else _split_of_new_run(settings, rows, share)

    if not _may_hold_out_other_rows(settings, rows, share, older_rule):
        return split
    # A share of changed data can include rows that the run has trained on. They stay train rows.
    untrained_split = without_trained_rows(split, read_run_fingerprints(folder))
    if untrained_split is not split:
        notice(
            f"Fewer rows are held out than {share.flag} asks for, because the run has already trained on some of the "
            "rows that this flag selects. Those rows stay in the train data, and the run continues."
        )
    return untrained_split


def _may_hold_out_other_rows(
    settings: Settings, rows: Selection, share: HeldOutShare, older_rule: FirstTurnSplit | None
) -> bool:
    """Return whether a resumed run's split may select other rows than it did in the run's last attempt.

    That can happen with --resume_with_changed_data, or if an older release's rule is applied to rows that this release
    reads differently.
    """
    accepts_changed_data = settings.run.resume_with_changed_data
    if not (accepts_changed_data or older_rule):
        return False
    state = RunFolder(settings.training.output_dir).state()
    has_same_data_and_share = state is not None and state.split_key == split_key(rows, share)
    if has_same_data_and_share:
        return False
    if older_rule and not accepts_changed_data:
        return older_rule.differs_from_reported_count()
    return True


def _split_of_new_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit:
    """Return the split of the run that --hold_out_like names, or of the model's own run, or else a new split."""
    return (
        _split_of_named_run(settings, rows, share)
        or _split_of_earlier_stage(settings, rows, share)
        or PromptSplit(rows, share)
    )


def _checked_against_earlier_stages(settings: Settings, split: PromptSplit) -> PromptSplit:
    """Return a classifier's split without the prompts that its model was trained on. For other runs, report those.

    Another run may teach something new about the same prompts, as dpo does after sft, so its split stays as it is.
    """
    model = settings.model.model_name_or_path
    fingerprints = read_fingerprints(Path(model).expanduser())
    if len(fingerprints) == 0:
        return split
    trained, untrained = partition_held_out_rows(split, fingerprints)
    if not trained:
        return split

    held_out_count = len(trained) + len(untrained)
    finding = f"{model} was trained on the prompts of {len(trained):,} of the {held_out_count:,} rows to hold out."
    if not settings.data.label_column:
        notice(f"{finding} So the eval metrics may be better than on new prompts.")
        return split
    if not untrained:
        raise Refusal(
            f"{finding} So they can't measure its accuracy. Name rows that it hasn't seen with --eval_dataset_name, or "
            "pass --eval_strategy no."
        )
    notice(f"{finding} Those rows are trained on again, and only the others are held out.")
    return holding_out_only(split, untrained)


def _split_of_named_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
    """Return the split of the run that --hold_out_like names, or None if the flag is unset or doesn't apply."""
    name = settings.run.hold_out_like
    if not name:
        return None
    named_run = TrainedRun.find(name)
    if named_run is None:
        if settings.saved_settings:  # A run must be able to resume after the named run has been removed.
            return None
        raise Refusal(
            f"--hold_out_like {name} is not the folder of a run. Name a run folder that has its run.yaml. Or, to hold "
            "out rows by this run's own seed, pass --hold_out_like ''."
        )

    split = named_run.split(rows, share)
    if split is None:
        notice(
            f"--hold_out_like has no effect, because the run in {name} had other data or held out another share of it. "
            "This run chooses its own held-out rows instead."
        )
    return split


def _split_of_earlier_stage(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
    """Return the rows that were held out when the run's model was trained, or None if a new split should be made.

    With any other split of the same data, the model would be evaluated on rows that it was trained on.
    """
    earlier_run = TrainedRun.find(settings.model.model_name_or_path)
    if earlier_run is None:
        return None
    split = earlier_run.split(rows, share)
    if not isinstance(split, ListedSplit):  # A new split gives the same rows, or there is no list of rows to reuse.
        return None

    usable_examples = (example for example in rows.all_examples(set()) if not example.problem)
    count_by_held_out = Counter(split.is_held_out(example) for example in usable_examples)
    holds_out_wanted_share = share.is_met_by(count_by_held_out[True], count_by_held_out.total())
    return split if holds_out_wanted_share else None
