"""Read the documents. A document is a row with a `text`, such as a whole Markdown file."""

from pathlib import Path
from typing import NamedTuple

from recipes.synthesis.drops import Drops
from recipes.synthesis.settings import DocumentArguments
from recipes.toolkit import read_rows
from trainers import Refusal


class Document(NamedTuple):
    source: str  # its file as the user named it, with the line if the file has several documents
    name: str  # the file's name without its extension, or "" if the file has several documents
    text: str


def read_documents(args: DocumentArguments, drops: Drops) -> tuple[list[str], list[Document]]:
    """Return the files that were read, and the documents of both the train split and the eval split."""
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
            problem = row.problem or "this row is no document. Name the column of the text with --columns text=COLUMN"
            if not args.skip_bad_rows:
                raise Refusal(
                    f"{row.location}: {problem}. To convert such rows yourself, pass --map FILE.py:FUNCTION. To skip "
                    "them, pass --skip_bad_rows."
                )
            drops.add("documents", "unreadable", row.location, problem)
    return files, documents
