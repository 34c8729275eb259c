"""Upload a finished run to the hub: the push that is still owed, or a first one."""

import argparse

from recipes.command import command
from recipes.run.folder import RunFolder
from recipes.run.hub import Publisher, push_result
from trainers.runtime.errors import Refusal


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("recipes push", description=__doc__)
    parser.add_argument("run_folder")
    parser.add_argument("--hub_model_id", help="by default the run's own, or else the folder's name")
    parser.add_argument("--hub_revision", help="the branch")
    parser.add_argument(
        "--hub_private_repo", choices=("true", "false"), type=str.lower, help="for a new repository (true)"
    )
    parser.add_argument("--hub_token", help="by default HF_TOKEN, or the token of `hf auth login`")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with command():
        folder = RunFolder(args.run_folder)
        with folder.claimed():
            if (state := folder.state()) is None or not state.finished:
                raise Refusal(f"{folder.path} holds no finished run. Run its training command again to finish it.")
            stored = {} if args.hub_model_id else state.hub
            publisher = Publisher(
                args.hub_model_id or stored.get("repo_id") or folder.path.resolve().name,
                args.hub_revision or stored.get("revision"),
                args.hub_private_repo == "true" if args.hub_private_repo else stored.get("private", True),
                args.hub_token,
            )
            publisher.check()
            state.hub = publisher.target  # where a second try goes, should this one fail
            folder.write_state(state)
            push_result(publisher, folder, state)


if __name__ == "__main__":
    main()
