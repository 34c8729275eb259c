"""The files that make up an export."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ExportedFiles:
    gguf: Path  # This has the language model.
    projector: Path | None = None  # This has the vision tower and its connector. None means that it takes only text.
    modelfile: Path | None = None  # There is one only for --format ollama.

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.gguf, self.projector, self.modelfile) if path]

    @property
    def scores_name(self) -> str:
        """The name of the file with this export's scores. A folder may hold several quantizations of one model."""
        return f"{self.gguf.stem}.scores.json"

    def in_folder(self, folder: Path) -> "ExportedFiles":
        """Return the paths that these files have once they are moved to `folder`."""
        return ExportedFiles(
            gguf=folder / self.gguf.name,
            projector=folder / self.projector.name if self.projector else None,
            modelfile=folder / self.modelfile.name if self.modelfile else None,
        )
