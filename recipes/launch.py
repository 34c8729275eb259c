"""List the launcher configs and example settings, or copy one to edit it."""

import argparse
import shutil
from pathlib import Path


def launch_files() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "launch_files" if (package / "launch_files").is_dir() else package.parent / "launch"
    return {path.name: path for path in sorted(folder.rglob("*")) if path.is_file()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("recipes launch", description=__doc__)
    parser.add_argument(
        "name", nargs="?", choices=launch_files(), metavar="NAME", help="the file to copy; none lists them"
    )
    parser.add_argument("destination", nargs="?", default=".", help="a folder or a new file (the working directory)")
    return parser


def main(argv: list[str] | None = None) -> None:
    files, parser = launch_files(), _parser()
    args = parser.parse_args(argv)
    if args.name is None:
        for name, path in files.items():
            summary = next(line for line in path.read_text().splitlines() if line.startswith("# "))
            print(f"{name:26}{summary[2:]}")
        return
    destination = Path(args.destination)
    destination = destination / args.name if destination.is_dir() else destination
    if destination.exists() or not destination.parent.is_dir():
        parser.error(f"{destination} exists already, or its folder doesn't. Choose another destination")
    shutil.copy(files[args.name], destination)
    print(f"Copied to {destination}")


if __name__ == "__main__":
    main()
