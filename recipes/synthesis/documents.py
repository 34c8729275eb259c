"""Read the documents. A document is a row with a `text`, such as a whole Markdown file."""

import shlex
from pathlib import Path
from typing import NamedTuple

from recipes.synthesis.drops import Drops
from recipes.synthesis.settings import DocumentArguments
from recipes.toolkit import ListedRow, gist, read_rows, unread_documents
from trainers import Refusal


class Document(NamedTuple):
    source: str  # its file as the user named it, with the line if the file has several documents
    name: str  # the file's name without its extension, or "" if the file has several documents
    text: str


def read_documents(args: DocumentArguments, drops: Drops) -> tuple[list[str], list[Document]]:
    """Return the files that were read, and the documents of both the train split and the eval split."""
    _refuse_unread_documents(args)
    # Naming the field says that a `text` beside other columns is a document, and not a prompt.
    files, rows = read_rows(**vars(args), dataset_text_field="text")
    whole_files = set(files)

    documents = []
    for row in rows:
        text = row.row.get("text")
        if isinstance(text, str) and not text.strip():
            drops.add("documents", "empty", row.location, "")
        elif isinstance(text, str) and not row.problem:
            name = Path(row.location).stem if row.location in whole_files else ""
            documents.append(Document(row.location, name, text))
        else:
            problem = _why_no_document(row)
            if not args.skip_bad_rows:
                raise Refusal(
                    f"{row.location}: {problem}. To convert such rows yourself, pass --map FILE.py:FUNCTION. To skip "
                    "them, pass --skip_bad_rows."
                )
            drops.add("documents", "unreadable", row.location, problem)
    return files, documents


def _refuse_unread_documents(args: DocumentArguments) -> None:
    """Refuse a folder of which only some documents would be read, before any request is paid for."""
    for reason, files in unread_documents(**vars(args), dataset_text_field="text").items():
        pattern = shlex.quote(f"{str(args.dataset_name).rstrip('/')}/**/*{Path(files[0]).suffix}")
        raise Refusal(
            f"{files[0]} would not be read ({reason}). Give the documents a folder of their own, in which no file is "
            f"named train. Or name the files with a pattern, as in --dataset_name {pattern}."
        )


def _why_no_document(row: ListedRow) -> str:
    if row.problem and (not row.columns or "text" in row.columns):
        return row.problem
    return (
        f"this row is no document. Its columns are: {gist(', '.join(row.columns), 300)}. Name the one that has the "
        "text with --columns text=COLUMN"
    )
