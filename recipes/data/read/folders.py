"""Decide which files in a folder are data, and which split each belongs to. Every other file gets a reason.

files in the folder                         result
train.jsonl, test.jsonl, notes.txt          a train split and a test split; notes.txt is not read
faq.txt, test-plan.txt, training/hr.md      all are train data, since no name is clearly that of a split
faq.csv, holdout_test.csv                   refused as ambiguous, and so is train_split/test.jsonl
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from recipes.config.data_files import CONVERTED_DOCUMENTS, DOCUMENTS, FORMATS, IMAGES, MARKDOWN, file_format
from recipes.data.read.hub import CACHE_NAME
from recipes.storage.files import RECORD_FILE, STATE_FILE
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal

EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
UnusedReasons = dict[str, str]  # Maps a file's path to the reason why it is not read.

_ROW_FORMATS = set(FORMATS) - set(DOCUMENTS)

_SPLIT_WORD = re.compile(rf"(?<![a-z])(?P<split>train|{'|'.join(EVAL_SPLITS)})(ing)?(?![a-z])")
_EVAL_SUFFIX = re.compile(rf"[\W_]({'|'.join(EVAL_SPLITS)})(?=\.)", re.IGNORECASE)  # As in corpus_test.txt.
_FILLER_IN_NAME = re.compile(r"[\W\d_]+|of|part|shard|data|set|split")
_HIDDEN_NAME = re.compile(r"\.|~\$|__(MACOSX|pycache__)")  # Office's lock files start with ~$.
_DOCUMENTATION_NAME = re.compile(r"(readme|changelog|licen[sc]es?|dataset_infos?)(\.|$)", re.IGNORECASE)
_OUTPUT_FILE_NAMES = ("evaluation.json", "evaluation_rows.jsonl", STATE_FILE)
_SET_ASIDE_FOLDER_NAME = re.compile(r"kept-\d+")  # `WrittenFiles` moves files that are in its way to such a folder.
_WRITTEN_BY_A_COMMAND = "written by a recipes command"
_MARKDOWN_BESIDE_ROWS = "Markdown in a folder with other data files, so taken for documentation"
_DOCUMENT_BESIDE_ROWS = "a document in a folder with other data files, so taken for documentation"
_BESIDE_TRAIN_FILES = "its name gives no split, while other files are named train"
# For these reasons, a file is passed over only because of the other files in its folder.
BECAUSE_OF_OTHER_FILES = (_MARKDOWN_BESIDE_ROWS, _DOCUMENT_BESIDE_ROWS, _BESIDE_TRAIN_FILES)
_MANY_FILES = 20


def files_by_split(folder: Path) -> tuple[dict[str, list[str]], UnusedReasons]:
    """Return the paths of the data files in each split, and for every file a reason to give if it is not read.

    Data files have a reason too, such as "in the split test", because the run may not use their split.
    """
    unused: UnusedReasons = {}
    files = list(_walk(folder, Path(), {folder.resolve()}, unused))
    if any(file_format(file.name) in _ROW_FORMATS for file in files):
        # Images are read if a row refers to them, so they are not reported as unused.
        files = [file for file in files if not is_image(file)]
    data_files = _select_data_files(folder, files, unused)
    if not data_files:  # In a folder that has only images, each image is a row.
        data_files = [file for file in files if is_image(file)]
        for file in data_files:
            del unused[str(folder / file)]

    splits: dict[str, list[str]] = {}
    reasons = {str(folder / file): _BESIDE_TRAIN_FILES for file in files}
    for split, split_files in _group_by_split(data_files).items():
        splits[split] = [str(folder / file) for file in split_files]
        reasons |= dict.fromkeys(splits[split], f"in the split {split}")
    return _one_split_per_file(folder, data_files) | splits, reasons | unused


def _one_split_per_file(folder: Path, data_files: list[Path]) -> dict[str, list[str]]:
    """Return a split named after each file, such as train_prefs for train_prefs.jsonl, unless there are many files."""
    if len(data_files) >= _MANY_FILES:
        return {}
    return {_without_extensions(file.name): [str(folder / file)] for file in data_files}


def is_documentation(file: str | Path) -> bool:
    """Return whether a file is named like a README or a licence."""
    return bool(_DOCUMENTATION_NAME.match(Path(file).name))


def is_image(file: str | Path) -> bool:
    return Path(file).suffix.lower() in IMAGES


def class_of_image(image: Path, data_folder: Path) -> str | None:
    """Return the name of the subfolder that an image is in, unless that is the data's own folder or a split's."""
    is_in_split_folder = bool(_SPLIT_WORD.fullmatch(image.parent.name.lower()))
    return None if image.parent == data_folder or is_in_split_folder else image.parent.name


def is_among_documents(file: str, files_of_split: list[str]) -> bool:
    """Return whether a file is one of several documents, and is not named for a split, as train-001.txt is."""
    name = Path(Path(file).name)
    if _SPLIT_WORD.search(str(name).lower()) and _is_named_only_for_split(name):
        return False
    return any(other != file and file_format(other) in DOCUMENTS for other in files_of_split)


def is_run_folder(folder: Path) -> bool:
    """Return whether this package wrote the folder as a run, a checkpoint or a merged model."""
    if (folder / STATE_FILE).is_file():
        return True
    return (folder / RECORD_FILE).is_file() and any(folder.glob("*config.json"))


def _walk(root: Path, subfolder: Path, visited: set[Path], unused: UnusedReasons) -> Iterator[Path]:
    """Yield the files under `root / subfolder` in sorted order, as paths relative to `root`.

    Hidden files and this package's own outputs are skipped, and added to `unused` with the reason. Links are followed,
    but no folder is entered twice: `visited` collects the resolved paths of the folders.
    """
    folder = root / subfolder
    written_files = WrittenFiles(folder)
    output_names = _recorded_output_names(written_files)
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if _HIDDEN_NAME.match(name):
            unused[str(path)] = "hidden"
        elif name in _OUTPUT_FILE_NAMES or name in output_names:
            unused[str(path)] = _WRITTEN_BY_A_COMMAND
        elif path.is_file():
            yield subfolder / name
        elif not path.is_dir():
            unused[str(path)] = "a broken link, or not a regular file"
        elif _is_output_folder(path, written_files):
            unused[str(path)] = _WRITTEN_BY_A_COMMAND
        elif path.resolve() in visited or (path.is_symlink() and _links_into_or_above(path, root)):
            unused[str(path)] = "a link to a folder that is already read"
        else:
            visited.add(path.resolve())
            yield from _walk(root, subfolder / name, visited, unused)


def _recorded_output_names(written_files: WrittenFiles) -> set[str]:
    """Return the names of the files and subfolders that this package has recorded as its outputs in a folder."""
    names = set()
    for path in written_files.names():
        top_name, slash, _ = path.partition("/")
        is_in_subfolder = bool(slash)
        # A file that the user has edited since it was written counts as the user's own.
        if is_in_subfolder or written_files.is_own(path):
            names.add(top_name)
    return names


def _is_output_folder(folder: Path, written_in_parent: WrittenFiles) -> bool:
    """Return whether this package created the folder: as a run, as its cache, or for files that it set aside."""
    if is_run_folder(folder) or folder.name == CACHE_NAME:
        return True
    return written_in_parent.private.is_dir() and bool(_SET_ASIDE_FOLDER_NAME.fullmatch(folder.name))


def _links_into_or_above(link: Path, root: Path) -> bool:
    """Return whether a link leads to a visible folder inside `root`, or to a folder that contains `root`.

    The first kind is read anyway under its real name. The second would add everything that lies around `root`.
    """
    target = link.resolve()
    root = root.resolve()
    if root.is_relative_to(target):
        return True
    if not target.is_relative_to(root):
        return False
    return not any(_HIDDEN_NAME.match(part) for part in target.relative_to(root).parts)


def _select_data_files(folder: Path, files: list[Path], unused: UnusedReasons) -> list[Path]:
    """Return the files that are data. Add the others, such as a README, to `unused` with the reason."""
    data_formats = {file_format(file.name) for file in files if not is_documentation(file)}
    has_row_files = bool(data_formats & _ROW_FORMATS)
    has_markdown_data = bool(data_formats & set(MARKDOWN))

    data_files = []
    for file in files:
        extension = file_format(file.name)
        is_markdown = extension in MARKDOWN
        if extension not in FORMATS:
            unused[str(folder / file)] = "not in a supported file format"
        elif is_markdown and has_row_files:
            unused[str(folder / file)] = _MARKDOWN_BESIDE_ROWS
        elif extension in CONVERTED_DOCUMENTS and has_row_files:
            unused[str(folder / file)] = _DOCUMENT_BESIDE_ROWS
        # Among other Markdown documents, README.md is one more document.
        elif is_documentation(file) and not (is_markdown and has_markdown_data):
            unused[str(folder / file)] = "documentation about the data"
        else:
            data_files.append(file)
    return data_files


def _group_by_split(data_files: list[Path]) -> dict[str, list[Path]]:
    """Return the files of each split, going by their names.

    Files whose names give no split are the train split, unless other files are named train. Then they are omitted.
    """
    files_by_kind = defaultdict(list)
    for file in data_files:
        kind = file_format(file.name)
        if _is_document(file):
            kind = "documents"
        elif is_image(file):
            kind = "images"
        files_by_kind[kind].append(file)
    split_of_file: dict[Path, str] = {}
    for kind, files in files_by_kind.items():
        split_of_file |= _splits_from_names(files, are_documents=kind == "documents")

    has_named_train_files = "train" in split_of_file.values()
    by_split = defaultdict(list)
    for file in data_files:
        if file in split_of_file:
            by_split[split_of_file[file]].append(file)
        elif not has_named_train_files:
            by_split["train"].append(file)
    return dict(by_split)


def _splits_from_names(files: list[Path], are_documents: bool) -> dict[Path, str]:
    """Return the split of each file whose path clearly gives one. The files are all documents, or all of one format.

    A word such as "test" in a path counts if the name says nothing else, as in test.jsonl. It also counts if all files
    have such a word and one of the words is "train", as in gsm8k_train.jsonl and holdout_test.jsonl.
    """
    split_of_file = {}
    for file in files:
        match = _SPLIT_WORD.search(file.as_posix().lower())
        if match:
            split_of_file[file] = match["split"]

    splits = set(split_of_file.values())
    all_follow_a_scheme = len(split_of_file) == len(files) and "train" in splits
    # If "train" is the only such word among documents, it may be their subject, as in staff-training.txt.
    may_be_subject = are_documents and len(splits) == 1
    if all_follow_a_scheme and not may_be_subject:
        return split_of_file
    return {file: split for file, split in split_of_file.items() if _is_named_only_for_split(file)}


def _is_named_only_for_split(file: Path) -> bool:
    """Return whether the part of the path that has a split's name has nothing else but filler such as numbers.

    That is true of test.txt, test-00001-of-00002.parquet and test/a.csv. It is not true of documents such as
    dev/setup.md and training.txt, where the word is more likely the title of a chapter.
    """
    part = next(part.lower() for part in file.parts if _SPLIT_WORD.search(part.lower()))
    is_in_subfolder = len(file.parts) > 1
    if _is_document(file) and (is_in_subfolder or "ing" in part):
        return False
    without_split_word = _SPLIT_WORD.sub("", _without_extensions(part), count=1)
    return not _FILLER_IN_NAME.sub("", without_split_word)


def refuse_ambiguous_names(folder: Path, splits: dict[str, list[str]]) -> None:
    """Raise `Refusal` if a file's path and its assigned split suggest both train data and eval data."""
    for split in ("train", *EVAL_SPLITS):
        for file in splits.get(split, ()):
            path = Path(file)
            suggested_splits = {split} | _all_split_words(path.relative_to(folder))
            eval_splits = suggested_splits - {"train"}
            if "train" in suggested_splits and eval_splits and not _is_document_named_for_its_subject(path):
                raise Refusal(
                    f"The path {path} is ambiguous: the file could be train data or {min(eval_splits)} data. Rename "
                    "it, or give each split's files yourself, by passing a file or a quoted glob to --dataset_name and "
                    "to --eval_dataset_name."
                )


def _all_split_words(path: Path) -> set[str]:
    """Return all split names in a path, including those joined to "set" or "data", as in testset and TrainData."""
    separated = re.sub("set|data", "_", path.as_posix().lower())
    return {match["split"] for match in _SPLIT_WORD.finditer(separated)}


def _is_document_named_for_its_subject(path: Path) -> bool:
    """Return whether the file is a document in whose path a word such as "test" doesn't mean a split.

    That is assumed of blood-test.txt and dev/setup.md, but not of corpus_test.txt if corpus.txt is next to it.
    """
    if not _is_document(path):
        return False
    name_without_suffix = _EVAL_SUFFIX.sub("", path.name)
    has_train_counterpart = name_without_suffix != path.name and path.with_name(name_without_suffix).exists()
    return not has_train_counterpart


def _is_document(file: Path) -> bool:
    return file_format(file.name) in DOCUMENTS


def _without_extensions(name: str) -> str:
    return name.partition(".")[0]
