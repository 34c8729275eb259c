"""The real huggingface_hub client against the stand-in hub."""

import re
import shutil
import signal
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.run import retries

from support import tiny
from support.processes import spawn
from support.stand_in_hub import READ_TOKEN, WRITE_TOKEN

PUSH = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": WRITE_TOKEN}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retries, "_RETRY_SECONDS", (0, 0, 0))


def files_with_a_token(folder, hub):
    """Among every byte that was written or uploaded. torch's archives are not compressed."""
    files = [(str(path), path.read_bytes()) for path in folder.rglob("*") if path.is_file()]
    files += [entry for branches in hub.repos.values() for branch in branches.values() for entry in branch.items()]
    assert any(name.endswith("training_args.bin") for name, _ in files)
    return [name for name, content in files if b"SECRET" in content]


def test_one_private_commit_of_a_fixed_list_that_loads(hub, train, tmp_path):
    (tmp_path / "run").mkdir()
    for name in (".env", "tokenizer_notes.txt"):
        (tmp_path / "run" / name).write_text("stray")
    train("sft", generate_during_eval=True, max_new_tokens=2, **PUSH)
    assert hub.commits == [("me/model", "main")] and hub.private["me/model"]
    assert set(hub.repos["me/model"]["main"]) == {
        "model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
        "chat_template.jinja", "recipe.json", "README.md", "curves.png", "train_results.json", "eval_results.json",
        "all_results.json",
    }  # fmt: skip
    assert files_with_a_token(tmp_path / "run", hub) == []
    assert not [
        name for name, content in hub.repos["me/model"]["main"].items() if str(tmp_path.parent).encode() in content
    ]
    remote, local = (AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("me/model", tmp_path / "run"))
    torch.testing.assert_close(remote, local, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained("me/model").chat_template == tiny.CHATML
    train("sft", generate_during_eval=True, **PUSH)
    assert len(hub.commits) == 1


@pytest.mark.parametrize(
    ("token", "http_statuses", "remedy"),
    [(None, [], "HF_TOKEN"), ("hf_wrong", ["401"], "HF_TOKEN"), (READ_TOKEN, ["403"], "--hub_model_id")],
)
def test_access_is_checked_before_training(token, http_statuses, remedy, hub, train, tmp_path):
    hub.repos["me/model"] = {"main": {}}
    printed = train("sft", status=2, **PUSH | {"hub_token": token})
    assert re.findall(r"HTTP (\d+)", printed) == http_statuses and remedy in printed
    assert not (tmp_path / "run").exists()


def test_a_transient_error_is_retried_on_a_new_public_branch(hub, train):
    hub.failing_commits = 2
    train("sft", hub_revision="trial", hub_private_repo=False, **PUSH)
    assert hub.commits == [("me/model", "trial")] and not hub.private["me/model"]


@pytest.mark.slow
@pytest.mark.parametrize("finish_with", ["push", "the same command"])
def test_a_failed_push_keeps_the_model_and_can_be_finished(finish_with, hub, train, cli, tmp_path):
    hub.failing_commits = 1000
    options = PUSH | {"hub_strategy": "every_save", "save_steps": 2}
    printed = train("sft", status=1, **options)
    assert len(re.findall(r"me/model.*HTTP 5\d\d", printed)) == 2  # the push at step 2, and the final one
    assert f"python -m recipes.push {tmp_path / 'run'}" in printed
    hub.failing_commits = 0
    cli("push", tmp_path / "run", hub_token=WRITE_TOKEN) if finish_with == "push" else train("sft", **options)
    assert hub.repos["me/model"]["main"]["model.safetensors"] == (tmp_path / "run/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["checkpoint", "all_checkpoints"])
def test_a_new_machine_resumes_from_the_hub(strategy, hub, train, settings, tmp_path):
    options = PUSH | {"hub_strategy": strategy, "save_steps": 1}
    spawn("dpo", settings("dpo", **options), fault=("step", 3, [signal.SIGKILL]))
    shutil.rmtree(tmp_path / "run")
    assert "--seed" in train("dpo", status=2, seed=1, **options)
    assert "checkpoint-2" in train("dpo", **options)
    train("dpo", output_dir=tmp_path / "whole")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_each_evaluation_gets_a_branch_and_a_hub_adapter_trains_on(hub, train, tmp_path):
    train("sft", use_peft=True, eval_steps=2, save_steps=2, push_each_evaluation=True, **PUSH)
    branches = hub.repos["me/model"]
    assert set(branches) == {"main", "step2", "step4"}
    assert (
        branches["step2"]["adapter_model.safetensors"]
        == (tmp_path / "run/checkpoint-2/adapter_model.safetensors").read_bytes()
    )
    train("sft", model_name_or_path="me/model", model_revision="step2", use_peft=True, output_dir=tmp_path / "next")
    assert tiny.logged(tmp_path / "next", "eval_perplexity")[0] == pytest.approx(
        tiny.logged(tmp_path / "run", "eval_perplexity")[1]
    )


def test_a_failed_push_is_finished_in_the_repository_that_it_was_meant_for(hub, train, cli, tmp_path):
    train("sft", model_init_kwargs={"token": "hf_otherSECRET"})
    hub.failing_commits = 4
    cli("push", tmp_path / "run", hub_model_id="org/wanted", hub_token=WRITE_TOKEN, status=1)
    cli("push", tmp_path / "run", hub_token=WRITE_TOKEN)
    assert hub.commits == [("org/wanted", "main")] and files_with_a_token(tmp_path / "run", hub) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "headers",
    [{"Retry-After": 240}, {"Retry-After": formatdate(1e9 + 240, usegmt=True)}, {"RateLimit": '"api";r=0;t=240'}],
)
def test_a_retry_waits_as_long_as_the_server_asks(headers, hub, train, monkeypatch):
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append, time=lambda: 1e9))
    hub.failing_commits = 1
    hub.failure = 429, {"error": "slow down"}, headers
    train("sft", **PUSH)
    assert waits == [240] and hub.commits == [("me/model", "main")]


def test_an_error_page_in_place_of_the_cards_check_is_retried(hub, train):
    hub.failing_validations = 2
    train("sft", **PUSH)
    assert hub.commits == [("me/model", "main")] and not hub.failing_validations


def test_a_refused_push_gives_the_servers_reason(hub, train):
    hub.failing_commits, hub.failure = 1, (403, {"error": "Private storage limit reached"}, {})
    printed = train("sft", status=1, **PUSH)
    assert "HTTP 403" in printed and "Private storage limit reached" in printed


def test_a_run_without_weights_is_not_pushed_and_not_finished(hub, train, cli, tmp_path):
    hub.repos["me/model"] = {"main": {"model.safetensors": b"earlier"}}
    train("sft")
    whole = (weights := tmp_path / "run/model.safetensors").read_bytes()
    weights.write_bytes(whole[:-9])
    assert weights.name in cli("push", tmp_path / "run", hub_model_id="me/model", hub_token=WRITE_TOKEN, status=2)
    assert not hub.commits
    assert weights.name in train("sft") and weights.read_bytes() == whole
