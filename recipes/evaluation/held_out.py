"""Have `evaluate --eval_fraction` hold out the rows that the models' own training held out."""

from functools import partial

from recipes.config.arguments import size_to_hold_out
from recipes.data.holding_out import HeldOutShare
from recipes.data.selection import PromptSplit, Selection
from recipes.inference.model import Model
from recipes.task.held_out_rows import TrainedRun, store_split


def hold_out_as_in_training(models: list[Model]) -> None:
    """Make each fine-tuned model be evaluated on the rows that its training held out.

    A model that no recipe trained, such as the base, is evaluated on the same rows as the first fine-tuned one.
    """
    if not size_to_hold_out(vars(models[0].data)):
        return
    runs = {model.name: _run_of(model) for model in models if model.record.recipe}
    if not runs:
        return
    first_run = next(iter(runs.values()))
    for model in models:
        run = runs.get(model.name, first_run)
        model.split_seed = run.seed  # it also draws a mixture's rows
        model.split_rule = partial(_split, run)


def _run_of(model: Model) -> TrainedRun:
    given = vars(model.data) | {"seed": model.args.seed}
    return TrainedRun.find(model.name) or TrainedRun.from_training_record(
        model.record, model.train_fingerprints(), given
    )


def _split(run: TrainedRun, rows: Selection, share: HeldOutShare) -> PromptSplit:
    split = run.split(rows, share)
    if run.folder:
        store_split(run.folder, split)
    return split or PromptSplit(rows, share)
