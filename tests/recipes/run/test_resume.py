"""Whatever happens to a run, the same command again gives the model of an uninterrupted one."""

import shutil
import signal
from functools import partial

import pytest
import torch
from filelock import FileLock
from trl import SFTTrainer

from support import tiny
from support.printed_lines import has_line
from support.processes import kill_if_exists, spawn
from support.stock import stock_trainer

KILL = [signal.SIGKILL]
LONG = {"max_steps": 9, "save_steps": 2}  # into a second epoch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options", "fault"),
    [
        ("sft", {}, ("checkpoint", 4, KILL)),
        ("sft", {"use_peft": True, "lora_dropout": 0.2, "eval_steps": 3}, ("step", 8, KILL)),
        ("sft", {"streaming": True, "packing": True}, ("step", 8, KILL)),
        ("dpo", {}, ("step", 7, KILL)),
        ("dpo", {"use_peft": True, "bf16": True}, ("checkpoint", 2, KILL)),
        ("dpo", {"streaming": True}, ("step", 8, KILL)),
        ("reward", {"gradient_accumulation_steps": 2}, ("step", 10, KILL)),
        ("reward", {"use_peft": True, "streaming": True}, ("result", 6, KILL)),
        ("clm", {"streaming": True}, ("checkpoint", 1, KILL)),
        ("clm", {"use_peft": True}, ("result", 6, KILL)),
    ],
)
def test_a_killed_run_ends_bit_identical(recipe, options, fault, train, settings, tmp_path):
    train(recipe, output_dir=tmp_path / "whole", **LONG, **options)
    statuses, printed = spawn(recipe, settings(recipe, **LONG, **options), fault=fault)
    assert statuses == [-signal.SIGKILL], printed
    printed = train(recipe, **LONG, **options)
    assert has_line(printed, "unusable") == (fault[0] == "checkpoint")
    assert not list(tmp_path.glob("run/kept-*/check*"))
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    whole, resumed = (tiny.read_json(tmp_path, name, "train_results.json")["train_loss"] for name in ("whole", "run"))
    assert resumed == pytest.approx(whole)
    assert tiny.logged(tmp_path / "run", "train_loss") == [resumed]
    assert tiny.logged(tmp_path / "run", "num_tokens") == tiny.logged(tmp_path / "whole", "num_tokens")
    assert tiny.read_json(tmp_path, "run/recipe.json") == tiny.read_json(tmp_path, "whole/recipe.json")
    assert sorted(path.name for path in (tmp_path / "run").glob("checkpoint-*")) == ["checkpoint-8", "checkpoint-9"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_finishes_the_step_and_saves(number, train, settings, tmp_path):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    assert spawn("sft", settings("sft", **options), fault=("step", 3, [number]))[0] == [128 + number]
    assert not tiny.read_json(tmp_path, "run/run_state.json")["finished"]
    assert "checkpoint-2" in train("sft", **options)
    train("sft", output_dir=tmp_path / "whole", **options)
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["removing", "removing a folder"])
def test_a_kill_while_an_old_checkpoint_is_removed_leaves_none_of_it(moment, train, settings, tmp_path):
    options = {"save_steps": 2, "save_total_limit": 1}
    fault = (moment, None, [partial(kill_if_exists, tmp_path / "run/checkpoint-4/checkpoint.json")])
    assert spawn("sft", settings("sft", **options), fault=fault)[0] == [-signal.SIGKILL]
    assert (tmp_path / "run/checkpoint-2").exists()
    train("sft", **options)
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-4"]


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(settings, tmp_path):
    assert spawn("sft", settings("sft"), fault=("step", 2, [signal.SIGINT] * 2))[0] == [130]
    assert not list((tmp_path / "run").glob("checkpoint-*"))


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(train, settings, tmp_path):
    options = {"save_steps": 1, "save_total_limit": 1}
    statuses, printed = spawn("sft", settings("sft", **options), fault=("checkpoint", 2, ["full disk"]))
    assert statuses == [1] and has_line(printed, tmp_path / "run", "disk") and "Traceback" not in printed
    assert "checkpoint-1" in train("sft", **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimizer.pt", "model.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_passed_over(name, train, tmp_path):
    train("sft", save_steps=2)
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    (tmp_path / "run/model.safetensors").unlink()
    damaged = tmp_path / "run/checkpoint-4" / name
    damaged.unlink() if name == "optimizer.pt" else damaged.write_bytes(damaged.read_bytes()[:100])
    printed = train("sft", save_steps=2)
    assert has_line(printed, "checkpoint-4", name) and has_line(printed, "Resuming", "checkpoint-2")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_a_finished_run_is_left_alone_and_another_run_is_refused(train, models, data, tmp_path):
    train("sft")
    written = (tmp_path / "run/model.safetensors").stat().st_mtime_ns
    for path in (tmp_path / "run/README.md", tmp_path / "run/checkpoint-4/optimizer.pt"):
        path.unlink()
    moved = shutil.copytree(data["sft"], tmp_path / "moved")
    assert has_line(train("sft", dataset_name=moved, logging_steps=3, eval_steps=2, save_steps=3), "already")
    tiny.write_rows(moved / "train.jsonl", tiny.rows("sft", 22, seed=9))
    changes = {
        ("--learning_rate", 0.001, 0.5): {"learning_rate": 0.5},
        ("--resume_with_changed_data",): {"dataset_name": moved},
        ("model:",): {"model_name_or_path": models(seed=5)},
        ("steps:", 4, 2): {"max_steps": 2},
    }
    for facts, change in changes.items():
        printed = train("sft", status=2, **change)
        assert has_line(printed, *facts) and "--overwrite_output_dir" in printed
    assert (tmp_path / "run/model.safetensors").stat().st_mtime_ns == written


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_a_lengthened_run_equals_a_long_one_with_new_intervals(recipe, train, tmp_path):
    train(recipe, lr_scheduler_type="constant", max_steps=3, logging_steps=3)
    train(recipe, lr_scheduler_type="constant", max_steps=8)
    train(recipe, lr_scheduler_type="constant", max_steps=8, output_dir=tmp_path / "whole")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert len(tiny.logged(tmp_path / "run")) == 1 + 5


@pytest.mark.slow
def test_resuming_from_a_chosen_checkpoint_ours_or_a_stock_trainers(train, settings, tmp_path):
    train("sft", save_steps=2, output_dir=tmp_path / "whole", dump_tokens=tmp_path / "t.jsonl")
    train("sft", resume_from_checkpoint=tmp_path / "whole/checkpoint-2")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert has_line(train("sft", resume_from_checkpoint=tmp_path / "whole/checkpoint-2"), "already")

    stock_trainer("sft", settings("sft"), tiny.read_rows(tmp_path / "t.jsonl"), False, save_steps=2).train()
    options = {"resume_from_checkpoint": tmp_path / "run-stock/checkpoint-2", "output_dir": tmp_path / "from_stock"}
    assert has_line(train("sft", **options), options["resume_from_checkpoint"], "Trainer")
    tiny.assert_same_weights(tmp_path / "run-stock/checkpoint-4", tmp_path / "from_stock", 1e-4)
    (tmp_path / "run-stock/checkpoint-2/optimizer.pt").write_bytes(b"PK")
    assert has_line(
        train("sft", status=2, **options | {"output_dir": tmp_path / "other"}), "checkpoint-2", "optimizer.pt"
    )


def test_overwriting_removes_only_what_a_run_wrote(train, tmp_path):
    train("sft")
    (tmp_path / "run/notes.txt").write_text("mine")
    train("sft", status=2, overwrite_output_dir=True, loss_type="nonsense")
    assert (tmp_path / "run/model.safetensors").exists()
    train("sft", overwrite_output_dir=True, use_peft=True, max_steps=2)
    names = {path.name for path in (tmp_path / "run").iterdir()}
    assert {"notes.txt", "checkpoint-2"} <= names and not {"model.safetensors", "config.json", "checkpoint-4"} & names


def test_folders_that_are_in_use_or_hold_another_model_are_refused(train, models, tmp_path):
    with FileLock(tmp_path / "run/.lock"):
        refusal = train("sft", status=2).splitlines()[-1]
    assert has_line(refusal, tmp_path / "run") and not (tmp_path / "run/run_state.json").exists()
    other = shutil.copytree(models(), tmp_path / "other")
    assert has_line(train("sft", status=2, output_dir=other), other / "config.json", "--overwrite_output_dir")
    printed = train("sft", status=2, model_name_or_path=other, output_dir=other, overwrite_output_dir=True)
    assert has_line(printed, other, "--output_dir")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "facts", "kept"),
    [
        (lambda loss: loss * torch.nan, ("loss", "step 3", "--learning_rate"), 2),
        (lambda loss: loss + (loss - loss.detach()).sqrt(), ("gradient", "step 3", "--learning_rate"), 2),
        (lambda loss: loss.detach().requires_grad_(), ("gradient", "zero"), 6),
        (lambda loss: torch.empty(1 << 50), ("--per_device_train_batch_size",), 2),
    ],
)
def test_a_broken_run_stops_before_it_saves(spoil, facts, kept, train, monkeypatch, tmp_path):
    kind = SFTTrainer
    compute = kind.compute_loss

    def spoiled(self, *args, **kwargs):
        loss = compute(self, *args, **kwargs)
        return spoil(loss) if self.state.global_step >= 2 else loss

    monkeypatch.setattr(kind, "compute_loss", spoiled)
    assert has_line(train("sft", status=1, max_steps=9, save_steps=1, save_total_limit=1), *facts)
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == [f"checkpoint-{kept}"]
    assert all(tensor.isfinite().all() for tensor in tiny.weights(tmp_path / f"run/checkpoint-{kept}").values())
    assert not (tmp_path / "run/model.safetensors").exists()


@pytest.mark.slow
def test_another_trainers_work_is_neither_taken_over_nor_removed(train, settings, tokens, data, tmp_path):
    stock = stock_trainer("sft", settings("sft"), tokens(data["sft"]), False, save_steps=2)
    stock.train()
    folder = tmp_path / "run-stock"
    unusable = shutil.copytree(
        folder, tmp_path / "unusable", ignore=shutil.ignore_patterns("optimizer.pt", "README.md")
    )
    assert has_line(train("sft", status=2, output_dir=unusable), unusable / "checkpoint-2", "--overwrite_output_dir")
    interrupted = shutil.copytree(folder, tmp_path / "interrupted")
    assert has_line(train("sft", output_dir=interrupted, max_steps=8, save_steps=1), "checkpoint-4", "Trainer")
    assert (interrupted / "checkpoint-2").exists()
    stock.save_model()
    assert "--resume_from_checkpoint" in train("clm", status=2, output_dir=folder)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [None, 2])
def test_a_signal_after_the_last_step_lets_the_run_finish(schedule, settings, tmp_path):
    values = settings("sft", save_strategy="no", eval_steps=schedule)
    statuses, printed = spawn("sft", values, fault=("evaluation", 3 if schedule else 2, [signal.SIGTERM]))
    assert statuses == [0] and "SIGTERM" in printed and (tmp_path / "run/model.safetensors").exists()


@pytest.mark.slow
def test_a_run_never_replaces_the_merged_model_that_it_starts_from(train, trained, tmp_path):
    trained("sft", use_peft=True, merge_adapter=True)
    printed = train("dpo", status=2, model_name_or_path=tmp_path / "run/merged", overwrite_output_dir=True)
    assert has_line(printed, tmp_path / "run/merged", "--output_dir")


@pytest.mark.slow
def test_deepspeeds_temporary_file_goes_with_its_unfinished_checkpoint(train, settings, tmp_path):
    assert spawn("sft", settings("sft", **LONG), fault=("checkpoint", 1, KILL))[0] == [-signal.SIGKILL]
    (tmp_path / "run/checkpoint-2/latest.tmp.4242").write_text("global_step2")  # not yet renamed to `latest`
    train("sft", **LONG)
    assert not list(tmp_path.glob("run/kept-*")) and not list(tmp_path.glob("run/**/latest*"))


@pytest.mark.slow
def test_a_requeued_job_goes_on_though_it_was_told_to_overwrite(train, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    train("sft", overwrite_output_dir=True, max_steps=2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Resuming" in train("sft", overwrite_output_dir=True)
    monkeypatch.setenv("SLURM_JOB_ID", "8")  # requeued before it had begun, so the folder is still the other job's
    assert "Resuming" not in train("sft", overwrite_output_dir=True, seed=1)


@pytest.mark.slow
def test_a_checkpoint_adds_no_more_to_the_record_after_many_others(train, tmp_path):
    def sizes():
        return [path.stat().st_size for path in (tmp_path / "run/.recipes").rglob("*.json")]

    options = {"save_steps": 1, "save_total_limit": 50, "use_peft": True}
    train("sft", max_steps=2, **options)
    largest = max(sizes())
    train("sft", max_steps=12, **options)
    assert max(sizes()) < 2 * largest and len(list(tmp_path.glob("run/checkpoint-*"))) == 12
