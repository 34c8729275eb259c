"""List the bundled launcher configs and example settings files, or copy one of them so that you can edit it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from recipes.config.command import Command
from recipes.config.values import setting
from trainers.runtime.errors import Refusal

_NAME_COLUMN_WIDTH = 26


@dataclass
class LaunchArguments:
    name: str | None = setting(None, "The name of the bundled file to copy. Without a name, all files are listed.")
    destination: str = setting(
        ".", "The folder to copy the file into, or a new name for the copy (default: the working directory)."
    )


def launch_files() -> dict[str, Path]:
    """Return the path of each bundled launcher config and example settings file, by its file name."""
    package = Path(__file__).parent
    folder = package / "launch_files"  # A wheel has the files here.
    if not folder.is_dir():
        folder = package.parent / "launch"  # A checkout of the repository has them here.
    return {path.name: path for path in sorted(folder.rglob("*")) if path.is_file()}


def work(options: LaunchArguments) -> None:
    """Copy the bundled file that `options` names, or list all bundled files if it names none."""
    files = launch_files()
    if options.name is None:
        _print_list(files)
        return
    if options.name not in files:
        raise Refusal(f"There is no bundled file named {options.name}. Choose one of these: {', '.join(files)}.")
    _copy(files[options.name], Path(options.destination))


def _print_list(files: dict[str, Path]) -> None:
    """Print each file's name, and as its description, the first comment line in it."""
    for name, path in files.items():
        first_comment = next(line for line in path.read_text().splitlines() if line.startswith("# "))
        print(name.ljust(_NAME_COLUMN_WIDTH) + first_comment.removeprefix("# "))


def _copy(file: Path, destination: Path) -> None:
    """Copy `file` into the folder `destination`, or to the new file `destination`. Never overwrite a file."""
    if destination.is_dir():
        destination = destination / file.name
    if destination.exists():
        raise Refusal(f"{destination} exists already, and is not overwritten. Choose another destination.")
    if not destination.parent.is_dir():
        raise Refusal(f"The folder of {destination} doesn't exist. Create it, or choose another destination.")
    shutil.copy(file, destination)
    print(f"Copied to {destination}")


COMMAND = Command(
    usage="launch [NAME [DESTINATION]]",
    summary=__doc__,
    example="launch fsdp2.yaml",
    classes=(LaunchArguments,),
    work=work,
    positional=("name", "destination"),
)
main = COMMAND.main

if __name__ == "__main__":
    main()
