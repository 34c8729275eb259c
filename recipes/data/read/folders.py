"""Which files of a folder are data, and of which split. Each of the others has a reason.

train.jsonl, test.jsonl, notes.txt          train, test, and one that names no split
faq.txt, test-plan.txt, training/hr.md      all train: none of these is plainly a split's name
faq.csv, holdout_test.csv                   refused, as is train_split/test.jsonl
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from recipes.config.data_files import FORMATS, IMAGES, MARKDOWN, PLAIN_TEXT, file_format
from recipes.data.read.hub import CACHE_NAME
from recipes.storage.files import RECORD_FILE, STATE_FILE
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
Unused = dict[str, str]  # the reason, by the file's path
_SPLIT_WORD = re.compile(rf"(?<![a-z])(train|{'|'.join(EVAL_SPLITS)})(ing)?(?![a-z])")
_FILLER = re.compile(r"[\W\d_]+|of|part|shard|data|set|split")
_HIDDEN = re.compile(r"\.|~\$|__(MACOSX|pycache__)")
_ABOUT_THE_DATA = re.compile(r"(readme|changelog|licen[sc]es?|dataset_infos?)(\.|$)", re.IGNORECASE)
_RUN = "written by a recipes command"


def files_by_split(folder: Path) -> tuple[dict[str, list[str]], Unused]:
    unused: Unused = {}
    found = list(_walk(folder, Path(), {folder.resolve()}, unused))
    if any(file_format(file.name) in set(FORMATS) - {*PLAIN_TEXT, *MARKDOWN} for file in found):
        found = [file for file in found if file.suffix.lower() not in IMAGES]  # they are read where a row names them
    by_split = _split_by_names(folder, found, unused)
    splits = {split: [str(folder / file) for file in files] for split, files in by_split.items()}
    # A file can also be asked for by its own name: train_prefs for train_prefs.jsonl.
    readable = [file for file in found if file_format(file.name) in FORMATS and str(folder / file) not in unused]
    by_name = {file.name.partition(".")[0]: [str(folder / file)] for file in readable if len(readable) < 20}
    reasons = {str(folder / file): "in no split, and others are named train" for file in found}
    reasons |= {file: f"in the split {split}" for split, files in splits.items() for file in files}
    return (by_name if splits else {}) | splits, reasons | unused


def is_run_folder(folder: Path) -> bool:
    """Or a checkpoint, or a merged model."""
    return (folder / STATE_FILE).is_file() or ((folder / RECORD_FILE).is_file() and any(folder.glob("*config.json")))


def _walk(root: Path, inside: Path, seen: set[Path], unused: Unused) -> Iterator[Path]:
    """Links are followed, and each folder is entered once."""
    folder = root / inside
    files = WrittenFiles(folder)
    # A file that the user has changed since is the user's.
    written = {name.partition("/")[0] for name in files.names() if "/" in name or files.is_own(name)}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if _HIDDEN.match(name):
            unused[str(path)] = "hidden"
        elif name in ("evaluation.json", "evaluation_rows.jsonl", STATE_FILE) or name in written:
            unused[str(path)] = _RUN
        elif path.is_file():
            yield inside / name
        elif not path.is_dir():
            unused[str(path)] = "a link to nothing, or no regular file"
        elif is_run_folder(path) or name == CACHE_NAME or (files.private.is_dir() and re.fullmatch(r"kept-\d+", name)):
            unused[str(path)] = _RUN
        elif path.resolve() in seen or (path.is_symlink() and _is_reached_anyway(path, root)):
            unused[str(path)] = "a link to what is read already"
        else:
            seen.add(path.resolve())
            yield from _walk(root, inside / name, seen, unused)


def _is_reached_anyway(link: Path, root: Path) -> bool:
    """Or leads back up, to all that lies around the folder."""
    target, root = link.resolve(), root.resolve()
    is_inside = target.is_relative_to(root) and not any(map(_HIDDEN.match, target.relative_to(root).parts))
    return is_inside or root.is_relative_to(target)


def _data_files(folder: Path, found: list[Path], unused: Unused) -> list[Path]:
    kinds = {file_format(file.name) for file in found if not _ABOUT_THE_DATA.match(file.name)}
    has_rows = bool(kinds & set(FORMATS) - {*PLAIN_TEXT, *MARKDOWN})
    files = []
    for file in found:
        kind = file_format(file.name)
        if kind not in FORMATS:
            unused[str(folder / file)] = "of a kind that can't be read"
        elif kind in MARKDOWN and has_rows:
            unused[str(folder / file)] = "Markdown beside files of rows"
        elif _ABOUT_THE_DATA.match(file.name) and not (kind in MARKDOWN and kinds & set(MARKDOWN)):
            unused[str(folder / file)] = "about the data"
        else:
            files.append(file)
    return files


def _split_by_names(folder: Path, found: list[Path], unused: Unused) -> dict[str, list[Path]]:
    """A split's word in a name counts if the name says nothing else, or if every file of its kind has such a word."""
    files = _data_files(folder, found, unused)
    kinds = defaultdict(list)
    for file in files:
        kinds["documents" if _is_document(file) else file_format(file.name)].append(file)
    named: dict[Path, str] = {}
    for kind, group in kinds.items():
        words = {file: _split_word(file) for file in group if _split_word(file)}
        splits = set(words.values())
        if len(words) == len(group) and "train" in splits and (len(splits) > 1 or kind != "documents"):
            named |= words
        else:
            named |= {file: split for file, split in words.items() if _is_bare(file)}
    by_split: dict[str, list[Path]] = {}
    has_train = "train" in named.values()
    for file in files:
        if file in named or not has_train:
            by_split.setdefault(named.get(file, "train"), []).append(file)
    return by_split


def refuse_doubtful_names(folder: Path, splits: dict[str, list[str]]) -> None:
    """A file whose path speaks both for training on it and against that."""
    for split in ("train", *EVAL_SPLITS):
        for path in map(Path, splits.get(split, ())):
            file = path.relative_to(folder)
            words = {word for word, _ in _SPLIT_WORD.findall(re.sub("set|data", "_", file.as_posix().lower()))} | {
                split
            }
            if "train" in words and len(words) > 1 and not _is_named_for_its_subject(path):
                raise Refusal(
                    f"{path} could be train data or {min(words - {'train'})} data. Rename it, or name each split's "
                    "files yourself, with a file or a quoted glob for --dataset_name and for --eval_dataset_name."
                )


def _is_named_for_its_subject(path: Path) -> bool:
    """As documents such as blood-test.txt and dev/setup.md are, but not corpus_test.txt beside corpus.txt."""
    plain = re.sub(rf"(?i)[\W_]({'|'.join(EVAL_SPLITS)})(?=\.)", "", path.name)
    return _is_document(path) and (plain == path.name or not path.with_name(plain).exists())


def _split_word(file: Path) -> str:
    word = _SPLIT_WORD.search(file.as_posix().lower())
    return word[1] if word else ""


def _is_bare(file: Path) -> bool:
    """As in test.txt, test-00001-of-00002.parquet or test/a.csv. Among documents, dev/ or training.txt is a chapter."""
    part = next(part for part in file.parts if _SPLIT_WORD.search(part.lower()))
    if _is_document(file) and (len(file.parts) > 1 or "ing" in part.lower()):
        return False
    return not _FILLER.sub("", _SPLIT_WORD.sub("", part.lower().partition(".")[0], 1))


def _is_document(file: Path) -> bool:
    return file_format(file.name) in (*PLAIN_TEXT, *MARKDOWN)
