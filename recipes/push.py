"""Upload a finished run or a merged model to the hub, or finish a pending upload."""

import os
from contextlib import nullcontext
from dataclasses import dataclass

from callbacks.checkpoints import MANIFEST
from recipes.config.arguments import PUSH_PRIVATE_TEXT, PUSH_SYSTEM_PROMPT
from recipes.config.command import Command
from recipes.config.values import setting
from recipes.run.folder import MERGED, RunFolder, RunState
from recipes.run.hub import Publisher, carried_over, push_result
from recipes.storage.files import RECORD_FILE, STATE_FILE
from trainers.runtime.errors import Refusal


@dataclass
class PushArguments:
    model_name_or_path: str = setting("", "The run folder, or what `merge` wrote.")
    hub_model_id: str | None = setting(None, "By default the run's own, or else the folder's name.")
    hub_revision: str | None = setting(None, "The branch.")
    hub_private_repo: bool | None = setting(
        None, "A new repository is private unless false. true refuses a public one."
    )
    hub_token: str | None = setting(None, "By default HF_TOKEN, or the token of `hf auth login`.")
    push_private_text: bool | None = setting(None, PUSH_PRIVATE_TEXT)
    push_system_prompt: bool | None = setting(None, PUSH_SYSTEM_PROMPT)


def _push(args: PushArguments) -> None:
    folder = RunFolder(args.model_name_or_path)
    names = sorted(os.listdir(folder.path)) if folder.path.is_dir() else []
    if {RECORD_FILE, "config.json"} <= set(names) and not {STATE_FILE, MANIFEST} & set(names):
        return _push_merged(args, folder, names)
    with folder.claimed():
        state = folder.state()
        if state is None or not state.finished:
            raise Refusal(f"{folder.path} holds no finished run. Run its training command again to finish it.")
        # Another repository has its own settings, but what was kept back stays so.
        is_another = args.hub_model_id not in (None, state.hub.get("repo_id"))
        publisher = Publisher(args, args, folder, carried_over(state.hub) if is_another else state.hub)
        publisher.check(state.results)
        folder.upgrade()
        folder.update_state(hub=publisher.target)  # where a second try goes, should this one fail
        push_result(publisher, folder, state)


def _push_merged(args: PushArguments, folder: RunFolder, names: list[str]) -> None:
    """Push a merged model. A run's own shares that run's record of pushed files, so either may replace the other."""
    run = RunFolder(folder.path.resolve().parent)
    state = run.state() if folder.path.resolve().name == MERGED else None
    publisher = Publisher(args, args, folder, {"pushed_files": state.hub.get("pushed_files", {})} if state else {})
    with run.claimed() if state else nullcontext():
        publisher.check(names)
        push_result(publisher, folder, RunState({}, 0, finished=True, results=names), "Add the merged model")
        if state:
            run.update_state(hub=state.hub | {"pushed_files": publisher.target["pushed_files"]})


_EXAMPLE = "push outputs/sft --hub_model_id me/my-model"
COMMAND = Command("push RUN", __doc__, _EXAMPLE, (PushArguments,), _push)
main = COMMAND.main

if __name__ == "__main__":
    main()
