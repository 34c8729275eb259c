"""The file formats that `--dataset_name` accepts, and the check that a named file exists."""

import glob
import re
from pathlib import Path, PurePosixPath

from trainers.runtime.errors import Refusal

JSON = (".jsonl", ".ndjson", ".json")
CSV = (".csv", ".tsv")
ARROW = (".arrow", ".feather")
PLAIN_TEXT = (".txt", ".text")
MARKDOWN = (".md", ".markdown")
HTML = (".html", ".htm")
CONVERTED_DOCUMENTS = (".pdf", ".docx", *HTML)
DOCUMENTS = (*PLAIN_TEXT, *MARKDOWN, *CONVERTED_DOCUMENTS)  # Files of all other formats have rows with fields.
TABLES = (*CSV, ".xlsx")
IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic")
FORMATS = (*JSON, *TABLES, ".parquet", *ARROW, *DOCUMENTS)
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def file_format(path: str) -> str:
    """Return the extension that gives a file's format: ".jsonl" for both data.jsonl and data.jsonl.gz."""
    name = PurePosixPath(path.lower())
    if name.suffix in _COMPRESSIONS:
        return PurePosixPath(name.stem).suffix
    return name.suffix


def refuse_missing_data(name: str) -> None:
    """Raise `Refusal` if `name` can only be a local file or folder, and there is none.

    A glob pattern and anything that could be a dataset id on the hub pass, since looking those up takes longer.
    """
    path = Path(name).expanduser()
    if path.is_file() or path.is_dir() or glob.has_magic(name):
        return
    could_be_on_hub = _HUB_ID.fullmatch(name) and file_format(name) not in FORMATS
    if not could_be_on_hub:
        raise Refusal(f"{name}: no such file or folder.")
