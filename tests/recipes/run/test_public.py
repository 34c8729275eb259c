"""Nothing becomes public by accident. Every byte that the stand-in hub received is searched for planted text."""

import base64
import json
import re
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes import sft
from recipes.run.public_card import redact_card

from support import tiny
from support.processes import spawn
from support.stand_in_hub import WRITE_TOKEN

PUSH = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": WRITE_TOKEN}
PUBLIC = PUSH | {"hub_private_repo": False}


def uploaded(hub):
    """Each request's body, and the files inside those that are commits."""
    bodies = [path.encode() + body for path, body in hub.received]
    commits = [json.loads(line) for path, body in hub.received if "/commit/" in path for line in body.splitlines()]
    return bodies + [base64.b64decode(line["value"]["content"]) for line in commits if line["key"] == "file"]


def leaks(hub, tmp_path):
    pattern = rb"ZQ_[a-z]{3,}|" + re.escape(str(tmp_path.parent).encode())
    return {found.decode() for content in uploaded(hub) for found in re.findall(pattern, content)}


@pytest.fixture
def planted(models, tmp_path, monkeypatch):
    """Settings in which each of the user's texts and names has a word that starts with ZQ_."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ZQ_scorer.py").write_text("from support.tiny import letters")

    def options(recipe):
        rows = [
            {
                "ZQ_column": f"ZQ_row {number}",
                "text": f"ZQ_row {number} " * 9,
                "chosen": "ZQ_good",
                "rejected": "ZQ_bad",
            }
            for number in range(12)
        ]
        path = tiny.write_rows(tmp_path / "ZQ_file.jsonl", rows)
        path.write_text(path.read_text() + "ZQ_broken\n")
        values = {"dataset_name": path, "eval_fraction": 0.25, "skip_bad_rows": True, "run_name": "ZQ_run"}
        values |= {"model_name_or_path": shutil.copytree(models(), tmp_path / "ZQ_base"), "output_dir": "ZQ_output"}
        if recipe == "clm":
            return values | {"columns": "text=text"}
        values |= {"system_prompt": "ZQ_system", "prompt_template": "ZQ_template {ZQ_column}"}
        if recipe in tiny.REWARDED:
            values |= {"reward_funcs": "ZQ_scorer.py:letters", "steps_per_generation": 2, "beta": 0.1}
        if recipe == "distill":
            values |= {"teacher_model_name_or_path": shutil.copytree(models(seed=1), tmp_path / "ZQ_teacher")}
        if recipe == "sft":
            values |= {"answer_columns": "ZQ_column", "generate_during_eval": True, "max_new_tokens": 1}
        return values

    return options


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        *(("sft", {"hub_strategy": name, "use_peft": True}) for name in ("end", "every_save", "all_checkpoints")),
        ("sft", {"hub_strategy": "checkpoint", "streaming": True, "load_best_model_at_end": True, "eval_steps": 1}),
        ("sft", {"push_each_evaluation": True, "eval_steps": 1}),
        ("grpo", {"hub_strategy": "all_checkpoints"}),
        *(
            (recipe, {"hub_strategy": "checkpoint", "use_peft": lora})
            for recipe in tiny.RECIPES
            for lora in (False, True)
        ),
    ],
    ids=str,
)
def test_a_public_repository_gets_no_prompt_row_or_local_name(recipe, options, planted, hub, train, tmp_path):
    train(recipe, save_steps=1, max_steps=2, **planted(recipe), **options, **PUBLIC)
    assert hub.commits and leaks(hub, tmp_path) == set()
    assert not [name for name in hub.repos["me/model"]["main"] if "rollouts" in name]  # they hold prompts as tokens


def test_a_later_push_asks_too_and_only_a_flag_includes_the_text(planted, hub, train, cli, tmp_path):
    train("sft", use_peft=True, merge_adapter=True, **planted("sft"))
    hub.repos["me/model"] = {"main": {}}
    for folder in ("ZQ_output", "ZQ_output/merged"):
        printed = cli("push", folder, hub_model_id="me/model", hub_token=WRITE_TOKEN)
        assert re.search("me/model.*--push_private_text", printed)
    assert leaks(hub, tmp_path) == set()
    local = AutoModelForCausalLM.from_pretrained("ZQ_output/merged").state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("me/model").state_dict(), local)
    cli("push", "ZQ_output", hub_token=WRITE_TOKEN, push_system_prompt=True)
    assert leaks(hub, tmp_path) == {"ZQ_system"}
    cli("push", "ZQ_output", hub_token=WRITE_TOKEN, push_private_text=True)
    assert leaks(hub, tmp_path) >= {"ZQ_template", "ZQ_column", "ZQ_base"}


@pytest.mark.parametrize("first_pushed", ["ZQ_output", "ZQ_output/merged"])
def test_text_that_a_push_withholds_stays_out_of_all_that_is_made_from_the_run(
    first_pushed, planted, hub, train, cli, tmp_path
):
    options = planted("sft")
    train("sft", use_peft=True, merge_adapter=True, max_steps=1, **options)
    cli("push", first_pushed, hub_model_id="me/first", hub_token=WRITE_TOKEN, push_private_text=False)

    cli("merge", "ZQ_output", output_dir="standalone")
    rows = {name: options[name] for name in ("dataset_name", "skip_bad_rows")}
    train("sft", model_name_or_path="ZQ_output", output_dir="later_stage", max_steps=1, **rows)
    # A value of true applies only to its own command.
    train("sft", model_name_or_path="ZQ_output", output_dir="allowed", max_steps=1, push_private_text=True, **rows)
    damaged = shutil.copytree("ZQ_output", tmp_path / "damaged")
    (damaged / "run_state.json").write_text("{")
    cli("merge", damaged, output_dir="of_damaged")

    folders = ("ZQ_output", "ZQ_output/merged", "standalone", "later_stage", "allowed", "of_damaged")
    for number, folder in enumerate(folders):
        cli("push", folder, hub_model_id=f"me/model-{number}", hub_token=WRITE_TOKEN)
        assert hub.private[f"me/model-{number}"]
        assert leaks(hub, tmp_path) == set(), folder


def test_a_merged_model_outside_its_run_remembers_what_a_push_withheld(planted, hub, train, cli, tmp_path):
    train("sft", use_peft=True, max_steps=1, **planted("sft"))
    cli("merge", "ZQ_output", output_dir="standalone")
    cli("push", "standalone", hub_model_id="me/first", hub_token=WRITE_TOKEN, push_system_prompt=False)
    cli("push", "standalone", hub_model_id="me/second", hub_token=WRITE_TOKEN)
    assert "ZQ_system" not in leaks(hub, tmp_path)
    assert "ZQ_template" in leaks(hub, tmp_path)


def test_a_private_repository_gets_the_prompts_until_it_is_made_public(planted, hub, train, tmp_path):
    options = planted("sft") | PUSH
    train("sft", max_steps=1, **options)
    assert hub.private["me/model"] and leaks(hub, tmp_path) >= {"ZQ_system", "ZQ_template"}
    hub.private["me/model"], hub.received = False, []
    train("sft", max_steps=2, **options)
    assert len(hub.commits) == 2 and leaks(hub, tmp_path) == set()


def test_a_public_repository_is_refused_where_a_private_one_was_asked_for(hub, train, trained, cli, tmp_path):
    hub.repos["me/model"] = {"main": {}}
    assert re.search("me/model.*--hub_private_repo", train("sft", status=2, hub_private_repo=True, **PUSH))
    assert not (tmp_path / "run").exists()
    trained("sft")
    options = {"hub_model_id": "me/model", "hub_token": WRITE_TOKEN, "hub_private_repo": True}
    assert re.search("me/model.*--hub_private_repo", cli("push", tmp_path / "run", status=2, **options))
    assert not hub.commits


@pytest.mark.slow
def test_a_new_machine_resumes_from_a_public_checkpoint(planted, hub, train, settings, tmp_path):
    options = planted("sft") | {"use_peft": True, "streaming": True, "output_dir": tmp_path / "run"}
    pushing = options | PUBLIC | {"hub_strategy": "checkpoint", "save_steps": 1}
    spawn("sft", settings("sft", **pushing), fault=("step", 3, [signal.SIGKILL]))
    shutil.rmtree(tmp_path / "run")
    assert "--lr_scheduler_type" in train("sft", status=2, **pushing | {"lr_scheduler_type": "cosine"})
    assert "checkpoint-2" in train("sft", **pushing)
    train("sft", **options | {"output_dir": tmp_path / "whole"})
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_trackio_gets_one_private_space(hub, settings, train):
    options = {"report_to": "trackio", "trackio_space_id": "me/space"}
    args = sft.build(settings("sft", **options)).args
    assert args.hub_private_repo is True and args.trackio_static_space_id is False
    assert sft.build(settings("sft", hub_private_repo=False, **options)).args.hub_private_repo is False
    hub.repos["me/space"] = {"main": {}}
    assert re.search("me/space.*--trackio_space_id", train("sft", status=2, **options))


@pytest.mark.parametrize(
    ("kwargs", "is_published"),
    [
        ({"enable_thinking": False, "budget": 3}, True),
        ({"persona": "secret"}, False),
        ({"documents": ["secret"]}, False),
        ({"levels": {"secret": 1}}, False),
    ],
)
def test_a_public_card_has_template_arguments_only_if_they_hold_no_text(kwargs, is_published):
    card = f"inputs = tokenizer.apply_chat_template(messages, **{kwargs!r}).to(model.device)\n"
    public = redact_card(card, "me/model", shares_private_text=False, shares_system_prompt=False)
    assert "secret" not in public
    assert (public == card) == is_published
