"""The output folder of `recipes evaluate`."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from recipes.evaluation.metrics import Result
from recipes.evaluation.stored import REPORT_FILE, ROWS_FILE, SUMMARY_FILE, Evaluation
from recipes.storage.files import full_disk_explained
from recipes.storage.journal import Journal, open_journal
from recipes.storage.written import WrittenFiles
from trainers.runtime.errors import Refusal

_JOURNAL_FILE = "evaluation.answers"


class ResultFolder:
    """Writes an evaluation's result files and its report, and holds the journal of its answers while it runs."""

    def __init__(self, output_dir: str, data_files: list[str]) -> None:
        """Raise `Refusal` if a result file would replace one of `data_files`, which are being evaluated on."""
        self._files = WrittenFiles(Path(output_dir).expanduser(), data_files)
        self.path = self._files.folder
        for name in (SUMMARY_FILE, ROWS_FILE):
            if self._files.is_input(name):
                raise Refusal(
                    f"The results would replace the data in {self.path / name}, which is an input of this evaluation. "
                    "Choose another --output_dir."
                )

    def answers_journal(self) -> AbstractContextManager[Journal]:
        """Lock the folder, and open the journal that lets an interrupted evaluation reuse the answers it has."""
        return open_journal(self._files.private / _JOURNAL_FILE, self.path)

    def save(self, summary: dict[str, Any], rows: list[Result]) -> Evaluation:
        """Write evaluation.json and evaluation_rows.jsonl, and return `summary` with `rows` added under "rows".

        The files of an earlier evaluation with other results are moved to a numbered folder, such as kept-1.
        """
        contents = {
            SUMMARY_FILE: json.dumps(summary, indent=2) + "\n",
            ROWS_FILE: "".join(json.dumps(row, default=str) + "\n" for row in rows),
        }
        with full_disk_explained("the results", self.path):
            earlier = [name for name in contents if (self.path / name).is_file()]
            if any((self.path / name).read_bytes() != contents[name].encode() for name in earlier):
                self._files.set_aside([*earlier, REPORT_FILE], "they are the results of another evaluation")
            for name, content in contents.items():
                self._files.write(name, content)
        return summary | {"rows": rows}

    def save_report(self, page: str) -> None:
        with full_disk_explained("the report", self.path):
            self._files.write(REPORT_FILE, page)
