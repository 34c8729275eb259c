"""`recipes.encode`: tokenise data as a recipe would, for a TRL trainer of your own.

rows = recipes.encode("pairs.jsonl", tokenizer, recipe="dpo")
DPOTrainer(model, train_dataset=rows, processing_class=tokenizer).train()
"""

from __future__ import annotations

import importlib
from datetime import date
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from recipes.config.arguments import DataArguments
from recipes.config.commands import RECIPES
from recipes.config.given import given_settings
from recipes.config.values import defaults_of, fields_of, instantiate
from recipes.data.encode import tokenise_usable_examples
from recipes.data.formats.base import Format
from recipes.data.load import load_data
from recipes.data.report import RowCounts, format_data_report
from recipes.data.splits.cached import CachedSplit
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.core.recipe import Recipe

# These data settings choose a run's splits or form its batches. With `encode`, the caller does both.
_UNSUPPORTED_SETTINGS = {
    "dataset_eval_split",
    "dataset_mixture",
    "datasets",
    "eval_dataset_config",
    "eval_dataset_name",
    "eval_fold",
    "eval_fraction",
    "eval_packing",
    "eval_rows",
    "max_eval_samples",
    "min_eval_seq_length",
    "packing",
    "packing_strategy",
    "padding_free",
    "shuffle_buffer_size",
    "shuffle_dataset",
    "streaming",
    "train_sampling_strategy",
}
# The values of `chat_template` that don't replace the tokenizer's own template.
_SUPPORTED_CHAT_TEMPLATES = ("auto", "none", "tokenizer")


def encode(
    rows: object,
    tokenizer: PreTrainedTokenizerBase,
    recipe: str = "sft",
    *,
    tokenize: bool = True,
    **data_settings: Any,
) -> Dataset:
    """Return the tokens that a recipe would train on, as a data set for that recipe's unmodified TRL trainer.

    The data report is printed, and is also attached to the result as `report`.

    Args:
        rows: Anything that `dataset_name` takes: a path, a hub id, a `Dataset`, a DataFrame or a list of dicts.
        tokenizer: The model's tokenizer. It isn't changed.
        recipe: The recipe's name, such as "sft" or "dpo".
        tokenize: If False, the kept rows are returned as TRL's messages in place of tokens.
        data_settings: Settings with the names of the flags, such as `max_length=1024`.
    """
    if recipe not in RECIPES:
        raise Refusal(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise Refusal(
            "The second argument of encode() must be a tokenizer object, as AutoTokenizer.from_pretrained returns it."
        )
    definition: Recipe = importlib.import_module(f"recipes.{recipe}").RECIPE
    given = given_settings(definition.dataclasses, data_settings | {"dataset_name": rows}, recipe)
    _refuse_settings_without_effect(definition, given)
    args, format = _data_arguments_and_format(definition, given, tokenizer)

    data = load_data(args, format, seed=0, evaluates=False, finds_eval_split=False)
    split = data.main
    if not isinstance(split, CachedSplit):
        raise Refusal(
            "encode() can't take a tokenised corpus, because each epoch uses other windows of its documents. Train on "
            "it with the clm recipe."
        )
    say(format_data_report(data.report()))

    # If the model is to write the answers, the tokenised rows have their prompts as messages too.
    if tokenize or format.model_writes_answers:
        dataset = split.format.for_own_trainer(split.examples)
    else:
        examples = tokenise_usable_examples(
            split.selection.examples(set()), split.format, RowCounts(), skip_bad_rows=True
        )
        dataset = _as_dataset([row for example in examples for row in format.as_messages(example)])
    dataset.report = data.report()
    return dataset


def _refuse_settings_without_effect(recipe: Recipe, given: dict[str, Any]) -> None:
    """Raise `Refusal` if `encode` was given a setting that doesn't affect the tokens, such as a learning rate."""
    supported = fields_of([DataArguments, recipe.format]).keys() - _UNSUPPORTED_SETTINGS
    unsupported = given.keys() - supported
    if unsupported:
        raise Refusal(f"{min(unsupported)} has no effect on the tokens that encode() returns. Remove it.")


def _data_arguments_and_format(
    recipe: Recipe, given: dict[str, Any], tokenizer: PreTrainedTokenizerBase
) -> tuple[DataArguments, Format]:
    """Build the recipe's data arguments and its format from the given settings and the recipe's defaults."""
    defaults = defaults_of(recipe.dataclasses) | recipe.all_defaults | {"template_date": date.today().isoformat()}
    values = defaults | given
    args = instantiate(DataArguments, values)
    if args.chat_template not in _SUPPORTED_CHAT_TEMPLATES:
        raise Refusal(
            "encode() doesn't change the tokenizer, so it can't apply another chat template. Set "
            "tokenizer.chat_template yourself, and pass chat_template='tokenizer'."
        )

    # For a setting that is None, the format keeps its own default.
    format_values = {name: value for name, value in (values | vars(args)).items() if value is not None}
    format_values |= {
        "tokenizer": tokenizer,
        "vocab_size": len(tokenizer),
        "is_retokenised_by_trl": True,
        "why_no_processor": "encode() takes only text. For images, use a recipe or TRL's own collators",
        "text_field_is_given": "dataset_text_field" in given,
    }
    format = instantiate(recipe.format, format_values)
    format.check()
    return args, format


def _as_dataset(rows: list[dict[str, Any]]) -> Dataset:
    """Return rows as a data set with every column that any row has. A row that lacks a column gets None there."""
    column_names = dict.fromkeys(name for row in rows for name in row)
    columns = {}
    for name in column_names:
        # TRL unpacks a row's template arguments with **, so they can't be None.
        missing_value: dict[str, Any] | None = {} if name == "chat_template_kwargs" else None
        columns[name] = [row.get(name, missing_value) for row in rows]
    return Dataset.from_dict(columns, on_mixed_types="use_json")
