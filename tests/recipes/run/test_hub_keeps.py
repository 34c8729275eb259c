"""Pushes destroy nothing on the hub, and the run says beforehand how much they will store."""

import json
import re
import shutil
import signal

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from transformers import TrainerCallback

from recipes import sft
from recipes.run import run

from support import sharding, tiny
from support.printed_lines import has_line
from support.processes import spawn
from support.stand_in_hub import WRITE_TOKEN

PUSH = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": WRITE_TOKEN}
# Large enough that the card, the logs and the random states are a small part of what is pushed.
WIDE = {"hidden_size": 256, "intermediate_size": 512}
LORA = {"use_peft": True, "lora_r": 128}


class AtEachStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **_):
        self.action(state.global_step)


def announced_bytes(printed):
    """Return the first size in the line that speaks of the hub, which is the total."""
    line = next(line for line in printed.splitlines() if re.search(r"\bhub\b", line) and re.search(r"\d[kMG]B", line))
    number, unit = re.search(r"([\d.]+)([kMG])B", line).groups()
    return float(number) * {"k": 1e3, "M": 1e6, "G": 1e9}[unit]


@pytest.mark.parametrize(
    "destroy",
    [
        lambda api: api.delete_repo("me/model"),
        lambda api: api.delete_branch("me/model", branch="release"),
        lambda api: api.delete_tag("me/model", tag="v1"),
        lambda api: api.super_squash_history("me/model"),
        lambda api: api.delete_file("theirs.txt", "me/model"),
    ],
)
def test_the_stand_in_notes_each_destructive_call(destroy, hub):
    hub.repos["me/model"] = {"main": {"theirs.txt": b"theirs"}}
    with pytest.raises(HfHubHTTPError):
        destroy(HfApi(token=WRITE_TOKEN))
    assert hub.destructive.pop()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_what_others_upload_during_a_run_stays(strategy, hub, settings):
    def upload(step):
        hub.repos["me/model"]["release"] = {"model.safetensors": b"their release"}
        hub.repos["me/model"]["main"][f"last-checkpoint/notes-{step}.txt"] = b"their notes"

    run(sft.RECIPE, settings("sft", hub_strategy=strategy, save_steps=1, **PUSH), callbacks=[AtEachStep(upload)])
    branches = hub.repos["me/model"]
    assert branches["release"] == {"model.safetensors": b"their release"}
    assert list(branches["main"].values()).count(b"their notes") == 4
    assert len({content for _, path, content in hub.committed if path == "model.safetensors"}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced_by_another", [False, True])
def test_a_later_attempt_removes_only_the_files_that_are_still_its_own(is_replaced_by_another, hub, train):
    options = PUSH | {"hub_strategy": "checkpoint"}
    train("sft", **options)
    files = hub.repos["me/model"]["main"]
    if is_replaced_by_another:
        files["last-checkpoint/optimizer.pt"] = b"theirs"
    train("sft", max_steps=6, save_only_model=True, **options)
    assert "last-checkpoint/scheduler.pt" not in files
    assert files.get("last-checkpoint/optimizer.pt") == (b"theirs" if is_replaced_by_another else None)


def test_a_runs_merged_model_takes_the_place_of_its_adapter(hub, train, cli, tmp_path):
    train("sft", use_peft=True, merge_adapter=True, **PUSH)
    cli("push", tmp_path / "run/merged", hub_model_id="me/model", hub_token=WRITE_TOKEN)
    files = hub.repos["me/model"]["main"]
    assert "model.safetensors" in files and not [name for name in files if name.startswith("adapter")]


def test_an_earlier_model_is_written_over_and_its_other_files_stay(hub, train, tmp_path):
    others = ("pytorch_model.bin", "LICENSE", "model.gguf")
    files = dict.fromkeys(("config.json", "model.safetensors", *others), b"earlier")
    hub.repos["me/model"] = {"main": files}
    assert "pytorch_model.bin" in train("sft", **PUSH)
    assert files["model.safetensors"] == (tmp_path / "run/model.safetensors").read_bytes()
    assert {name for name, content in files.items() if content == b"earlier"} == set(others)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "name"),
    [
        ("sft", {}, "adapter_config.json"),
        ("sft", {}, "model.safetensors.index.json"),
        ("sft", {"use_peft": True}, "model.safetensors"),
        ("clm", {}, "chat_template.jinja"),
    ],
)
def test_a_file_that_would_be_loaded_with_the_model_is_refused_before_training(
    recipe, options, name, hub, train, trained, cli, models, tmp_path
):
    hub.repos["me/model"] = {"main": {name: b"earlier"}}
    if recipe == "clm":
        options = {"model_name_or_path": models(template=None)}
    printed = train(recipe, status=2, **options, **PUSH)
    assert name in printed and "--hub_model_id" in printed and not (tmp_path / "run").exists()
    trained(recipe, **options)
    assert name in cli("push", tmp_path / "run", hub_model_id="me/model", hub_token=WRITE_TOKEN, status=2)
    assert hub.repos["me/model"] == {"main": {name: b"earlier"}}


@pytest.mark.slow
def test_a_new_machine_fetches_nothing_that_is_left_of_another_checkpoint(hub, train, settings, tmp_path):
    options = PUSH | {"hub_strategy": "checkpoint", "save_steps": 1}
    hub.repos["me/model"] = {"main": {"last-checkpoint/adapter_model.safetensors": b"earlier"}}
    spawn("sft", settings("sft", **options), fault=("step", 3, [signal.SIGKILL]))
    shutil.rmtree(tmp_path / "run")
    hub.received.clear()
    assert "checkpoint-2" in train("sft", **options)
    assert not [path for path, _ in hub.received if "adapter_model" in path]
    train("sft", output_dir=tmp_path / "whole")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_a_checkpoint_of_a_users_own_trainer_is_skipped(hub, train, tmp_path):
    train("sft", output_dir=tmp_path / "whole", save_steps=2)
    checkpoint = tmp_path / "whole/checkpoint-2"
    files = {f"last-checkpoint/{path.name}": path.read_bytes() for path in checkpoint.iterdir()}
    # These are the entries that `VerifiedCheckpoints` writes when it is used alone.
    manifest = json.loads(files["last-checkpoint/checkpoint.json"])
    plain_manifest = {key: manifest[key] for key in ("format_version", "step", "files", "checksums")}
    files["last-checkpoint/checkpoint.json"] = json.dumps(plain_manifest).encode()
    hub.repos["me/model"] = {"main": files}

    printed = train("sft", hub_strategy="checkpoint", **PUSH)
    assert has_line(printed, "checkpoint", "me/model", "beginning")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_trackio_is_kept_from_squashing_a_data_set(train, monkeypatch):
    pytest.importorskip("trackio")
    monkeypatch.setenv("TRACKIO_DATASET_ID", "me/logs")
    monkeypatch.setenv("SPACE_REPO_NAME", "space")
    assert "TRACKIO_DATASET_ID" in train("sft", status=2, report_to="trackio")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("sft", {}),
        ("sft", {"hub_strategy": "every_save", "save_steps": 2, "max_steps": 5}),
        ("sft", {"hub_strategy": "checkpoint", "save_steps": 0.5}),
        ("sft", {"hub_strategy": "all_checkpoints", "save_strategy": "epoch", "max_steps": 13}),
        ("sft", {"hub_strategy": "checkpoint", "save_steps": 2, "save_only_model": True}),
        ("sft", {"hub_strategy": "checkpoint", "save_steps": 2, "optim": "sgd"}),
        ("sft", {"hub_strategy": "checkpoint", "save_steps": 2, "dtype": "bfloat16", "bf16": None}),
        ("sft", {"push_each_evaluation": True, "eval_steps": 1, "eval_delay": 2}),
        ("sft", {"push_each_evaluation": True, "eval_steps": 3, "hub_strategy": "every_save", "save_steps": 2}),
        ("dpo", {"hub_strategy": "checkpoint", "save_steps": 2, **LORA}),
        ("reward", {"hub_strategy": "every_save", "save_steps": 2, **LORA}),
    ],
)
def test_the_announced_total_is_what_the_hub_receives(recipe, options, hub, train, models):
    options = PUSH | options | {"model_name_or_path": models(**WIDE)}
    planned = announced_bytes(train(recipe, dry_run=True, **options))
    assert not hub.repos
    assert announced_bytes(train(recipe, **options)) == planned
    assert planned == pytest.approx(hub.stored_bytes(), rel=0.05)


@pytest.mark.slow
def test_the_total_of_an_adapter_that_is_trained_further_with_new_tokens(hub, train, models, tmp_path):
    base = models(template=None, markers=(), **WIDE)
    train("sft", model_name_or_path=base, chat_template="chatml", output_dir=tmp_path / "first", **LORA)
    printed = train("sft", model_name_or_path=tmp_path / "first", use_peft=True, **PUSH)
    assert announced_bytes(printed) == pytest.approx(hub.stored_bytes(), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["fsdp2", "zero2", "zero3"])
def test_the_total_of_a_sharded_run(launcher, hub, settings, models, tmp_path):
    options = PUSH | {"hub_strategy": "checkpoint", "save_steps": 2, "use_cpu": None}
    values = settings("sft", model_name_or_path=models(**WIDE), **options)
    statuses, printed = spawn("sft", values, 2, launcher=sharding.launcher(launcher, tmp_path))
    assert statuses == [0, 0], printed
    assert announced_bytes(printed) == pytest.approx(hub.stored_bytes(), rel=0.1)
