"""Turn an adapter into a standalone model, with its tokenizer, template and generation config."""

import argparse
from pathlib import Path

from recipes.command import command
from recipes.files import writing_to
from recipes.inference.record import ABOUT_FILE, as_trained
from trainers.models.merging import write_merged
from trainers.models.source import find_model
from trainers.runtime.errors import Refusal


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("recipes merge", description=__doc__)
    parser.add_argument("run_folder", help="a run folder, a checkpoint, or an adapter's hub id")
    parser.add_argument("--output_dir", required=True, help="a new folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="float32 is exact"
    )
    parser.add_argument("--trust_remote_code", action="store_true")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with command():
        destination = Path(args.output_dir).expanduser()
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise Refusal(f"{destination} is not an empty folder. Choose another --output_dir.")
        if destination.resolve() == Path.cwd():
            raise Refusal("The merged model is moved into place whole. Name a folder inside the working directory.")
        origin = find_model(args.run_folder, trust_remote_code=args.trust_remote_code)
        with writing_to(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
        write_merged(origin, destination, as_trained(origin), ABOUT_FILE, args.dtype)


if __name__ == "__main__":
    main()
