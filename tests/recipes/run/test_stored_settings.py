"""A run stores all that it used, so that a later release, or its run.yaml, gives the same run."""

import os
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import recipes
from recipes import sft
from recipes.config.settings import NOT_STORED
from recipes.config.values import fields_of
from recipes.run import training

from support import tiny
from support.printed_lines import has_line

OTHER_ROW = {"prompt": [tiny.turn("user", "why")], "completion": [tiny.turn("assistant", "cat")]}


def as_next_release(monkeypatch):
    for module in ("core.resolve", "run.changed_tokens"):
        monkeypatch.setattr(f"recipes.{module}.__version__", "9.0.0")


def files_of(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def test_the_release_has_one_number(cli, trained, tmp_path):
    assert cli("--version") == f"finetune-recipes {recipes.__version__}\n"
    assert f"\n## {recipes.__version__}\n" in (Path(recipes.__file__).parents[1] / "CHANGELOG.md").read_text()
    trained("sft")
    for name in ("run.yaml", "run_state.json", "recipe.json", "checkpoint-4/checkpoint.json"):
        assert yaml.safe_load((tmp_path / "run" / name).read_text())["release"] == recipes.__version__


def test_run_yaml_has_every_setting(trained, tmp_path):
    trained("sft")
    stored = yaml.safe_load((tmp_path / "run/run.yaml").read_text())
    assert fields_of(sft.RECIPE.dataclasses).keys() - set(NOT_STORED) <= {*stored, *stored["defaults"]}


@pytest.mark.slow
def test_a_default_that_changes_later_is_kept_on_resuming_and_by_run_yaml(train, cli, monkeypatch, tmp_path):
    options = {"lr_scheduler_type": "constant", "max_train_samples": 9}
    train("sft", **options, max_steps=6, output_dir=tmp_path / "whole")
    train("sft", **options)
    as_next_release(monkeypatch)
    monkeypatch.setitem(sft.RECIPE.defaults, "weight_decay", 0.5)
    monkeypatch.setitem(sft.RECIPE.defaults, "sample_rows", "first")
    assert "Resuming" in train("sft", **options, max_steps=6)
    cli("sft", config=tmp_path / "whole/run.yaml", output_dir=tmp_path / "again")
    for name in ("run", "again"):
        tiny.assert_same_weights(tmp_path / name, tmp_path / "whole")
    train("sft", **options, max_steps=6, output_dir=tmp_path / "new")
    with pytest.raises(AssertionError):
        tiny.assert_same_weights(tmp_path / "new", tmp_path / "whole")


@pytest.mark.slow
def test_edited_rows_are_refused_under_a_later_release_too(train, monkeypatch, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows("sft", 22))
    train("sft", dataset_name=path)
    as_next_release(monkeypatch)
    tiny.write_rows(path, tiny.rows("sft", 22, seed=5))
    os.utime(path, (0, 0))
    assert "--resume_with_changed_data" in train("sft", dataset_name=path, max_steps=6, status=2)
    assert "Resuming" in train("sft", dataset_name=path, max_steps=6, resume_with_changed_data=True)


@pytest.mark.slow
def test_the_same_files_resume_where_a_later_release_reads_them_otherwise(train, monkeypatch, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows("sft", 22))
    train("sft", dataset_name=path)
    path.touch()
    monkeypatch.setattr("recipes.data.splits.cached._code_key", lambda _: "b2")
    monkeypatch.setattr("recipes.data.formats.answers.Answers.parse", lambda _, row, __: replace(row, row=OTHER_ROW))
    assert "--resume_with_changed_data" in train("sft", dataset_name=path, max_steps=6, status=2)
    as_next_release(monkeypatch)
    assert has_line(train("sft", dataset_name=path, max_steps=6), recipes.__version__, "9.0.0", "tokens")


@pytest.mark.slow
def test_run_yaml_refuses_a_link_that_has_moved(train, cli, models, tmp_path):
    link, config = tmp_path / "best", tmp_path / "run/run.yaml"
    link.symlink_to(models())
    train("sft", model_name_or_path=link)
    link.unlink()
    link.symlink_to(models(seed=1))
    assert models(seed=1) in cli("sft", config=config, output_dir=tmp_path / "again", status=2)
    assert not (tmp_path / "again").exists()
    cli("sft", models(), config=config, output_dir=tmp_path / "again")
    tiny.assert_same_weights(tmp_path / "again", tmp_path / "run")
    cli("sft", link, config=config, output_dir=tmp_path / "other")


@pytest.mark.slow
def test_run_yaml_refuses_a_teacher_that_has_changed(train, cli, models, tmp_path):
    teacher = shutil.copytree(models(seed=1), tmp_path / "teacher")
    train("distill", teacher_model_name_or_path=teacher, max_steps=1)
    shutil.copytree(models(seed=2), teacher, dirs_exist_ok=True)
    again = {"config": tmp_path / "run/run.yaml", "output_dir": tmp_path / "again"}
    assert has_line(cli("distill", **again, status=2), teacher, "expected_weights")
    cli("distill", **again, teacher_model_name_or_path=teacher)


@pytest.mark.slow
def test_a_hub_model_that_has_changed_is_not_taken_for_the_runs_base(train, cli, hub, models, tmp_path):
    hub.repos["me/changing"] = {"main": files_of(models())}
    train("sft", model_name_or_path="me/changing", use_peft=True)
    ids = torch.tensor([[5, 40, 7]])
    before = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")(ids).logits
    commit = tiny.read_json(tmp_path, "run/adapter_config.json")["revision"]
    hub.repos["me/changing"] = {"main": files_of(models(seed=1)), commit: files_of(models())}

    again = {"config": tmp_path / "run/run.yaml", "output_dir": tmp_path / "again"}
    assert f"--model_revision {commit}" in cli("sft", **again, status=2)
    cli("sft", **again, model_revision=commit)
    tiny.assert_same_weights(tmp_path / "again", tmp_path / "run")
    cli("merge", tmp_path / "run", output_dir=tmp_path / "merged")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits, before)


def test_an_upgrade_replaces_the_cached_tokens(settings, train, monkeypatch, tmp_path):
    def entries():
        return sorted(path.parent.name for path in tmp_path.glob("cache/*/*/checksums.json"))

    def upgrade(code):
        monkeypatch.setattr("recipes.data.splits.cached._code_key", lambda _: code)

    options = {"cache_dir": tmp_path / "cache", "packing": True}
    upgrade("a1")
    train("sft", **options, dry_run=True)
    train("dpo", cache_dir=tmp_path / "cache", dry_run=True)
    count = len(entries())
    upgrade("b2")
    train("sft", **options, dry_run=True)
    assert len(entries()) == count and sum(name.endswith("a1") for name in entries()) == 2  # dpo's, which are recent

    running = sft.build(settings("sft", **options))
    for path in tmp_path.glob("cache/*/*/checksums.json"):
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    upgrade("c3")
    train("sft", **options, dry_run=True)
    assert {name[-2:] for name in entries()} == {"b2", "c3"}
    assert len(running.train_dataset[0]["input_ids"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("command", ["audit", "sweep"])
def test_a_signal_as_one_run_ends_stops_the_next(command, settings, monkeypatch, tmp_path):
    def write_card(*args):
        signal.raise_signal(signal.SIGTERM)
        stock(*args)

    stock = training.write_card
    monkeypatch.setattr(training, "write_card", write_card)
    with pytest.raises(SystemExit) as stop:
        if command == "audit":
            recipes.audit.run(**settings("sft", folds=3))
        else:
            recipes.sweep.run("sft", {"learning_rate": [1e-3, 1e-2]}, **settings("sft", learning_rate=None))
    assert stop.value.code == 143
    assert [tiny.read_json(path)["finished"] for path in tmp_path.glob("run/*/run_state.json")] == [True]
