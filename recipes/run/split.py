"""Decide by which rule a run holds out rows. One that follows another run holds out the same rows as that one."""

from collections import Counter
from pathlib import Path

from recipes.compat.prompts import FirstTurnSplit, splits_by_first_turn
from recipes.config.settings import Settings
from recipes.data.holding_out import HeldOutShare
from recipes.data.selection import PromptSplit, Selection
from recipes.run.folder import RunFolder
from recipes.storage.files import read_run_fingerprints
from recipes.task.held_out_rows import ListedSplit, TrainedRun, split_key, stored_split, without_trained_rows
from trainers.batching.samplers import data_seed
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal


def split_of_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit:
    """Return the rows that the run held out so far, or those of the run that it follows, or else a new split."""
    if not settings.saved_settings:
        return _split_of_new_run(settings, rows, share)
    folder = Path(settings.training.output_dir).expanduser()
    split: PromptSplit | None = stored_split(folder, rows, share)
    earlier_rule = None
    if splits_by_first_turn(settings.origin.release):
        earlier_rule = FirstTurnSplit(rows, share, folder, vars(settings.data))
    if split is None:
        split = ListedSplit.of(earlier_rule) if earlier_rule else _split_of_new_run(settings, rows, share)
    if not (settings.run.resume_with_changed_data or earlier_rule):
        return split
    state = RunFolder(folder).state()
    if state and state.split_key == split_key(rows, share):  # the data and the share are still the same
        return split
    if earlier_rule and not (settings.run.resume_with_changed_data or earlier_rule.has_moved()):
        return split

    # A share of other rows can take in some that the run has trained on. They stay train rows.
    untrained = without_trained_rows(split, read_run_fingerprints(folder))
    if untrained is not split:
        notice(f"fewer rows are held out than {share.flag} asks for, as the run has trained on the others")
    return untrained


def without_needless_hold_out_like(settings: Settings, split: PromptSplit | None) -> Settings:
    """Drop the flag where the run would get the same rows without it, so that its run.yaml needs no other run."""
    if not settings.run.hold_out_like or type(split) is not PromptSplit:
        return settings
    has_own_seed = split.share.seed == data_seed(settings.training)
    if has_own_seed and _split_of_earlier_stage(settings, split.rows, split.share) is None:
        return settings.with_chosen(hold_out_like=None)
    return settings


def _split_of_new_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit:
    followed = _split_of_named_run(settings, rows, share) or _split_of_earlier_stage(settings, rows, share)
    return followed or PromptSplit(rows, share)


def _split_of_named_run(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
    name = settings.run.hold_out_like
    if not name:
        return None
    run = TrainedRun.find(name)
    if run is None and not settings.saved_settings:
        raise Refusal(
            f"--hold_out_like {name} is not the folder of a run. Name one that has its run.yaml, or hold out rows by "
            "this run's own seed with --hold_out_like ''."
        )
    split = run.split(rows, share) if run else None
    if run and split is None:
        notice(f"--hold_out_like has no effect: {name} had other data or held out another share")
    return split


def _split_of_earlier_stage(settings: Settings, rows: Selection, share: HeldOutShare) -> PromptSplit | None:
    """With any other split of the same data, the model would be evaluated on rows that it was trained on."""
    run = TrainedRun.find(settings.model.model_name_or_path)
    split = run.split(rows, share) if run else None
    if not isinstance(split, ListedSplit):  # a new split is the same, or there is no list to keep
        return None
    sides = Counter(split.is_held_out(example) for example in rows.all_examples(set()) if not example.problem)
    return split if share.is_met_by(sides[True], sides.total()) else None
