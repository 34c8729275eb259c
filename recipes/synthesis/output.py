"""Write train.jsonl, test.jsonl and the report into --output_dir."""

import json
from collections.abc import Mapping
from pathlib import Path

from recipes.synthesis.facts import Fact
from recipes.synthesis.wordings import WordedFact
from recipes.toolkit import WrittenFiles
from trainers import Refusal

REPORT_FILE = "synthesis.json"


def replies_file(folder: Path) -> Path:
    return WrittenFiles(folder).private / "synthesis.answers"


def refuse_folder_among_documents(folder: Path, dataset_name: str, files: list[str]) -> None:
    """Refuse an output folder that would make the rows be read as documents, or the documents as rows."""
    real_folder = folder.resolve()
    is_in_documents = real_folder.is_relative_to(Path(dataset_name).expanduser().resolve())
    has_documents = any(Path(file).expanduser().resolve().is_relative_to(real_folder) for file in files)
    if is_in_documents or has_documents:
        raise Refusal(
            f"--output_dir {folder} and the documents in {dataset_name} share a folder, so the rows and the documents "
            "would be read as one data set. Choose an --output_dir of its own."
        )


def write_folder(folder: Path, worded_facts: list[WordedFact], report: Mapping[str, object]) -> None:
    """Write the rows and the report. A file of the user's that is in the way is moved to a `kept-N` folder."""
    train_lines = [_line(worded.fact, wording) for worded in worded_facts for wording in worded.train]
    test_lines = [_line(worded.fact, wording) for worded in worded_facts for wording in worded.test]

    data_files = WrittenFiles(folder, are_data=True)
    # The old test rows go first, so that a kill can't leave them beside new train rows that have the same wordings.
    data_files.discard("test.jsonl")
    data_files.write("train.jsonl", "".join(train_lines))
    data_files.write("test.jsonl", "".join(test_lines))
    WrittenFiles(folder).write_json(REPORT_FILE, report)


def _line(fact: Fact, wording: str) -> str:
    messages = [{"role": "user", "content": wording}, {"role": "assistant", "content": fact.answer}]
    return json.dumps({"messages": messages, "source": fact.source, "quote": fact.quote}, ensure_ascii=False) + "\n"
