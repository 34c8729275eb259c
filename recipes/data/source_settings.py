"""Find the train and eval `Source`s that the data settings name: a single data set, or the parts of a mixture.

A mixture is given in a config file, in either of two forms:

    datasets:                                    dataset_mixture:
      - {path: chats.jsonl, fraction: 0.7}         datasets:
      - {path: me/maths, fraction: 0.3}              - {id: chats.jsonl, weight: 2}
                                                     - {id: me/maths, weight: 0.1}
                                                   seed: 7
"""

from typing import Any

from recipes.config.arguments import DataArguments
from recipes.config.values import instantiate
from recipes.data.read.folders import EVAL_SPLITS
from recipes.data.read.mapping import RowMap
from recipes.data.read.options import ReadOptions
from recipes.data.read.sources import Collection, Source, find_collection
from trainers.runtime.errors import Refusal

_PART_KEYS = ("path", "id", "name", "config", "split", "data_dir", "data_files", "columns", "weight", "fraction")


def find_train_sources(args: DataArguments) -> list[Source]:
    """Return one source for each part of the mixture, or one for --dataset_name, or none if there is no train data."""
    _check_mixture_keys(args)
    parts = _mixture_parts(args)
    if parts:
        sources = [_source_of_mixture_part(part, args) for part in parts]
        have_fraction = [source.fraction is not None for source in sources]
        if any(have_fraction) and not all(have_fraction):
            raise Refusal(
                "Only some data sets of the mixture have a `fraction`. Give one for all of them, or for none."
            )
        return sources

    if not args.dataset_name:
        return []
    collection = find_collection(args.dataset_name, args.dataset_config, args.cache_dir)
    return [_new_source(collection, args.dataset_train_split, args)]


def find_eval_sources(args: DataArguments, train_sources: list[Source], finds_eval_split: bool) -> list[Source]:
    """Return the source for --eval_dataset_name, or else for the eval split of each train data set.

    If the settings name no eval data and `finds_eval_split` is set, a single train data set's own validation or test
    split is used, if it has one.
    """
    if args.eval_dataset_name:
        return _sources_of_eval_dataset(args, args.eval_dataset_name)

    split = args.dataset_eval_split
    is_single_data_set = bool(train_sources) and not _mixture_parts(args)
    if split is None and finds_eval_split and is_single_data_set:
        available = train_sources[0].collection.splits
        not_trained_on = [name for name in EVAL_SPLITS if name not in args.dataset_train_split]
        split = next((name for name in not_trained_on if name in available), None)
    if not split:
        return []
    return [_new_source(source.collection, split, args) for source in train_sources]


def _sources_of_eval_dataset(args: DataArguments, name: str) -> list[Source]:
    """Return the split of --eval_dataset_name to evaluate on: the named split, or a usual eval split, or "train"."""
    config = args.eval_dataset_config
    shares_train_config = name == args.dataset_name or not args.dataset_name
    if not config:
        config = args.dataset_config if shares_train_config else None
    collection = find_collection(name, config, args.cache_dir)

    split = args.dataset_eval_split
    if split is None:
        split = next((usual for usual in EVAL_SPLITS if usual in collection.splits), "train")
    elif split in EVAL_SPLITS and set(collection.splits) == {"train"}:
        split = "train"  # A single file has only this split, whatever it is used for.
    if not split:  # The user passed an empty --dataset_eval_split.
        return []
    return [_new_source(collection, split, args)]


def _mixture_parts(args: DataArguments) -> list[Any]:
    """Return the entries that describe the mixture's data sets, unchecked, or [] if the data isn't a mixture."""
    mixture = args.dataset_mixture or {}
    return args.datasets or mixture.get("datasets") or []


def _check_mixture_keys(args: DataArguments) -> None:
    """Raise `Refusal` if `dataset_mixture` has no data sets, or has a key that would have no effect."""
    if args.dataset_mixture is None:
        return
    used_keys = {"seed", "test_split_size"}
    if not args.datasets:  # Otherwise that setting lists the data sets.
        used_keys.add("datasets")
    if args.dataset_mixture.keys() - used_keys or not _mixture_parts(args):
        raise Refusal(
            "dataset_mixture must have a list of data sets under `datasets`. Its only other keys are `seed` and "
            "`test_split_size`."
        )


def _source_of_mixture_part(part: object, args: DataArguments) -> Source:
    """Check one entry of a mixture, such as {"path": "a.jsonl", "weight": 2}, and return the source that it names."""
    entry = part if isinstance(part, dict) else {}
    name = entry.get("path") or entry.get("id")
    if not isinstance(name, str):
        raise Refusal(f"Each data set of a mixture needs a `path` or an `id`, but this one has neither: {part!r}.")

    unknown_keys = entry.keys() - set(_PART_KEYS)
    if unknown_keys:
        raise Refusal(
            f"The data set {name} in the mixture has the unknown key {min(unknown_keys)}. The valid keys are "
            f"{', '.join(_PART_KEYS)}."
        )

    amounts = {key: entry[key] for key in ("weight", "fraction") if entry.get(key) is not None}
    are_valid_numbers = all(isinstance(amount, int | float) and amount >= 0 for amount in amounts.values())
    if len(amounts) > 1 or not are_valid_numbers:
        raise Refusal(
            f"The data set {name} in the mixture can have a `weight` or a `fraction`, but not both, and the value must "
            "be a number of 0 or more."
        )

    config = entry.get("name") or entry.get("config")
    collection = find_collection(name, config, args.cache_dir, entry.get("data_dir"), entry.get("data_files"))
    split = entry.get("split") or args.dataset_train_split
    return _new_source(collection, split, args, keep_columns=entry.get("columns"), **amounts)


def _new_source(collection: Collection, split: str, args: DataArguments, **mixture_options: Any) -> Source:
    """Return a source for one split of a data set, which reads its files as the data settings say."""
    return Source(
        collection,
        split,
        download=not args.streaming,
        cache_dir=args.cache_dir,
        options=instantiate(ReadOptions, vars(args)),
        row_map=RowMap.named(args.map),
        **mixture_options,
    )
