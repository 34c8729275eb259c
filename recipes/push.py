"""Upload a finished run or a merged model to the hub, or finish a pending upload."""

import os
from dataclasses import dataclass

from recipes.command import Command
from recipes.config.values import setting
from recipes.files import RECORD_FILE, STATE_FILE
from recipes.run.folder import MANIFEST, RunFolder, RunState
from recipes.run.hub import Publisher, push_result
from trainers.runtime.errors import Refusal


@dataclass
class PushArguments:
    model_name_or_path: str = setting("", "The run folder, or what `merge` wrote.")
    hub_model_id: str | None = setting(None, "By default the run's own, or else the folder's name.")
    hub_revision: str | None = setting(None, "The branch.")
    hub_private_repo: bool | None = setting(None, "For a new repository (true).")
    hub_token: str | None = setting(None, "By default HF_TOKEN, or the token of `hf auth login`.")


def _push(args: PushArguments) -> None:
    folder = RunFolder(args.model_name_or_path)
    names = sorted(os.listdir(folder.path)) if folder.path.is_dir() else []
    if {RECORD_FILE, "config.json"} <= set(names) and not {STATE_FILE, MANIFEST} & set(names):
        publisher = Publisher(args, folder, earlier={})
        publisher.check()
        return push_result(publisher, folder, RunState({}, 0, finished=True, results=names), "Add the merged model")
    with folder.claimed():
        if (state := folder.state()) is None or not state.finished:
            raise Refusal(f"{folder.path} holds no finished run. Run its training command again to finish it.")
        publisher = Publisher(args, folder, earlier={} if args.hub_model_id else state.hub)
        publisher.check()
        folder.update_state(hub=publisher.target)  # where a second try goes, should this one fail
        push_result(publisher, folder, state)


_EXAMPLE = "push outputs/sft --hub_model_id me/my-model"
COMMAND = Command("push RUN", __doc__, _EXAMPLE, (PushArguments,), _push, is_brief=True)
main = COMMAND.main

if __name__ == "__main__":
    main()
