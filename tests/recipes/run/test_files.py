"""No command removes, replaces or trusts a file that it shouldn't, and none leaves litter or secrets."""

import json
import os
import random
import re
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from recipes import sft
from recipes.__main__ import main

from support import tiny
from support.processes import spawn
from support.stand_in_hub import WRITE_TOKEN
from support.stock import load, stock_trainer

KILL = [signal.SIGKILL]
# Names that some command writes, names beside them, and names that none does.
PLACES = """
    README.md run.yaml recipe.json chat_template.jinja config.json adapter_config.json data_report.json samples.jsonl
    trainer_state.json eval_results.json eval_results_step0.json evaluation.json evaluation_rows.jsonl curves.png
    merged/README.md merged/config.json merged/model.gguf merged/deep/notes.txt runs/mine/events.out.tfevents.1
    checkpoint-1/notes.txt checkpoint-2/README.md checkpoint-3/notes.json checkpoint-4/optimizer.pt
    checkpoint-500/notes.txt checkpoint-600/model.safetensors reference_log_probs/mine.safetensors kept-1/README.md
    notes.txt .staging/notes.txt
""".split()


def files_in(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file() and ".recipes" not in path.parts]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_foreign_files_and_edits_survive_any_sequence_of_commands(seed, settings, data, tmp_path, capsys):
    draw, run, recipe = random.Random(seed), tmp_path / "run", ["sft", "dpo"][seed % 2]
    run.mkdir()
    rows = shutil.copy(data[recipe] / "train.jsonl", run / draw.choice(["rows.jsonl", "evaluation.jsonl"]))
    mine, steps, statuses = {rows.read_bytes()}, 1, Counter()

    def scatter(number):
        written = [path for path in files_in(run) if path.name not in (".lock", "run_state.json") and path != rows]
        targets = [run / name for name in draw.sample(PLACES, 3)] + draw.sample(written, min(2, len(written)))
        for index, path in enumerate(targets):
            if (old := path.read_bytes() if path.exists() else b"") in mine:
                continue
            mark = f"<{number} {index}>".encode()
            path.parent.mkdir(parents=True, exist_ok=True)
            # Half of the edits keep the size.
            path.write_bytes(old[: -len(mark)] + mark if draw.random() < 0.5 else old + mark)
            mine.add(path.read_bytes())

    for number in range(9):
        steps += 1
        values = {"dataset_name": rows, "eval_fraction": 0.2, "save_steps": 1, "max_steps": steps, "use_peft": True}
        values = settings(
            recipe, **values, generate_during_eval=True, max_new_tokens=1, overwrite_output_dir=not number
        )
        using = {"dataset_name": rows, "max_eval_samples": 2}
        words, options = draw.choice([
            ([recipe], values),
            ([recipe], values | {"merge_adapter": True}),
            *([
                ([recipe], values | {"overwrite_output_dir": True, "use_peft": draw.random() < 0.5, "max_steps": 2}),
                ([recipe], values | {"do_train": False, "do_eval": True, "save_steps": None}),
                (["evaluate", values["model_name_or_path"]], using | {"output_dir": run}),
                (["merge", str(run)], {"output_dir": run / "merged"}),
            ] if number else []),
        ])  # fmt: skip
        try:
            main([*words, *tiny.flags({name: value for name, value in options.items() if value is not None})])
            statuses[0] += 1
        except SystemExit as stop:
            assert stop.code == 2, capsys.readouterr().err
        assert mine <= {path.read_bytes() for path in files_in(run)}, words
        assert rows.read_bytes() == (data[recipe] / "train.jsonl").read_bytes()
        scatter(number)
    assert statuses[0] >= 3


@pytest.mark.slow
def test_lengthening_keeps_what_was_added_and_the_merged_model(train, tmp_path):
    run = tmp_path / "run"
    train("sft", use_peft=True, merge_adapter=True)
    (run / "merged/model.gguf").write_text("mine")
    (run / "README.md").write_text("my card")
    first = (run / "merged/model.safetensors").read_bytes()
    printed = train("sft", use_peft=True, max_steps=6)
    assert str(run / "kept-1") in printed and "--merge_adapter" in printed
    assert (run / "kept-1/README.md").read_text() == "my card" and "6 steps" in (run / "README.md").read_text()
    assert (run / "merged/model.safetensors").read_bytes() == first
    assert "kept-" not in train("sft", use_peft=True, max_steps=6, merge_adapter=True)
    assert (run / "merged/model.safetensors").read_bytes() != first and (run / "merged/model.gguf").exists()


@pytest.mark.slow
def test_untouched_folders_get_no_litter_and_foreign_files_stay_in_place(train, data, tmp_path):
    run, options = tmp_path / "run", {"use_peft": True, "save_steps": 1, "generate_during_eval": True}
    train("dpo", merge_adapter=True, max_new_tokens=1, **options)
    mine = [run / "checkpoint-500/notes.txt", run / "checkpoint-3/notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert "kept-" not in train("dpo", max_steps=6, max_new_tokens=1, merge_adapter=True, **options)
    rows = shutil.copy(run / "samples.jsonl", tmp_path / "before")  # the run's own file, now as its data
    train("sft", dataset_name=run / "samples.jsonl", overwrite_output_dir=True, max_steps=1, columns="text=prompt")
    assert all(path.exists() for path in mine) and (run / "samples.jsonl").read_bytes() == rows.read_bytes()
    assert {path.name for path in run.iterdir() if path.is_dir()} == {
        ".recipes", "runs", "checkpoint-1", "checkpoint-3", "checkpoint-500",
    }  # fmt: skip
    assert len(list(run.glob("runs/*/*"))) == 1 and not (run / "adapter_config.json").exists()


@pytest.mark.slow
def test_inputs_stay_where_they_are(train, cli, settings, data, tmp_path):
    (run := tmp_path / "run").mkdir()
    inputs = {"run.yaml": "# mine\nlearning_rate: 0.002\n", "chat_template.jinja": tiny.CHATML}
    for name, text in (inputs | {"recipe.json": "my soup"}).items():
        (run / name).write_text(text)
    options = {"config": run / "run.yaml", "chat_template": run / "chat_template.jinja", "learning_rate": None}
    assert "run.used.yaml" in train("sft", **options)
    assert {name: (run / name).read_text() for name in inputs} == inputs
    assert (run / "kept-1/recipe.json").read_text() == "my soup"
    printed = train("sft", status=2, **options | {"seed": 1})
    assert str(run / "run.used.yaml") in printed and "--config" in printed
    assert "finished" in cli("sft", config=run / "run.used.yaml")
    cli("sft", config=run / "run.used.yaml", max_steps=5)
    assert (
        "max_steps: 5" in (run / "run.used.yaml").read_text() and (run / "run.yaml").read_text() == inputs["run.yaml"]
    )
    (run / "recipe.json").write_text('{"seed": 42}')
    printed = train("sft", status=2, config=run / "recipe.json", overwrite_output_dir=True)
    assert str(run / "recipe.json") in printed and "--output_dir" in printed

    for name, more in {"samples.jsonl": {"generate_during_eval": True}, "checkpoint-4/a.jsonl": {}}.items():
        rows = shutil.copy(data["sft"] / "train.jsonl", run / name)
        printed = train("sft", status=2, dataset_name=rows, eval_fraction=0.2, overwrite_output_dir=True, **more)
        assert str(rows) in printed and "--output_dir" in printed
    rows = shutil.copy(rows, run / "evaluation_rows.jsonl")
    printed = cli("evaluate", run, dataset_name=rows, output_dir=run, keep_train_rows=True, status=2)
    assert str(rows) in printed and "--output_dir" in printed


def test_an_output_file_replaces_only_its_unchanged_self(cli, models, tmp_path):
    path = tmp_path / "answers.jsonl"
    for _ in range(2):
        assert "kept-" not in cli("generate", models(), prompt="how", output_file=path, max_new_tokens=1)
    path.write_text(edited := path.read_text().replace("how", "HOW"))
    printed = cli("generate", models(), dataset_name=path, output_file=path, status=2)
    assert "--output_file" in printed and str(path) in printed and "input" in printed
    cli("generate", models(), prompt="why", output_file=path, max_new_tokens=1)
    assert (tmp_path / "kept-1/answers.jsonl").read_text() == edited


@pytest.mark.slow
def test_nothing_is_removed_through_a_link(train, tmp_path):
    train("sft", save_steps=2)
    (tmp_path / "run/checkpoint-2").rename(tmp_path / "backup")
    (tmp_path / "run/checkpoint-2").symlink_to(tmp_path / "backup")
    before = files_in(tmp_path / "backup")
    train("sft", save_steps=2, max_steps=8)
    train("sft", save_steps=2, overwrite_output_dir=True)
    assert files_in(tmp_path / "backup") == before


def zeroed(path, count=512):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(len(content[middle : middle + count])) + content[middle + count :])


@pytest.mark.parametrize("name", ["tokens.arrow", "packed.arrow", "counts.json", "prompt_ids.npy"])
def test_a_damaged_cache_is_made_anew(name, settings, tmp_path, capsys):
    values = settings("sft", packing=True, cache_dir=tmp_path / "cache")
    whole = sft.build(values).train_dataset.to_list()
    for path in (tmp_path / "cache").rglob(name):
        zeroed(path)
    assert sft.build(values).train_dataset.to_list() == whole
    assert "damaged" in capsys.readouterr().err.replace(str(tmp_path), "")  # The folder is named after this test.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recipe.json", "adapter_model.safetensors"])
def test_a_damaged_result_is_named(name, trained, cli, tmp_path):
    trained("sft", use_peft=True)
    (tmp_path / "run" / name).write_text("{")
    printed = cli("generate", tmp_path / "run", prompt="why", status=2)
    assert "damaged" in printed.replace(str(tmp_path), "")  # The folder is named after this test.


def test_a_warm_cache_is_only_read(train, tmp_path):
    train("sft", packing=True, dry_run=True, cache_dir=(cache := tmp_path / "cache"))
    for lock in cache.rglob("*.lock"):
        lock.unlink()
    before = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
    train("sft", packing=True, max_steps=1, cache_dir=cache)
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*")} == before


@pytest.mark.parametrize("name", ["checkpoint-4/optimizer.pt", "checkpoint-4/model.safetensors", "reference*/train*"])
@pytest.mark.slow
def test_damage_that_keeps_the_size_is_found(name, train, tmp_path):
    options = {"save_steps": 2, "lr_scheduler_type": "constant"}
    train("dpo", **options)
    train("dpo", output_dir=tmp_path / "whole", max_steps=6, **options)
    zeroed(path := next((tmp_path / "run").glob(name)), 64)
    printed = train("dpo", max_steps=6, **options)
    assert bool(re.search(rf"{re.escape(path.name)}[^/\n]*damaged", printed)) == name.startswith("checkpoint")
    assert (tmp_path / "run/kept-1" / path.relative_to(tmp_path / "run")).exists()
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_a_stream_goes_on_if_the_rows_that_it_trained_on_are_unchanged(train, tmp_path):
    rows, path = tiny.rows("sft", 1200), tmp_path / "rows.jsonl"
    options = {"dataset_name": path, "streaming": True, "shuffle_buffer_size": 20, "max_steps": 5, "save_steps": 1}
    options["per_device_train_batch_size"] = 220
    tiny.write_rows(path, [*rows[:1100], {"question": "why"}, *rows[1101:]])
    assert "line 1101" in train("sft", status=2, **options)
    tiny.write_rows(path, [rows[1], *rows[1:]])
    assert re.search(r"train data.*tokens", train("sft", status=2, **options))
    tiny.write_rows(path, rows)
    assert "Resuming" in train("sft", **options)
    train("sft", output_dir=tmp_path / "whole", **options)
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    tiny.write_rows(path, rows + rows[:5])
    assert "finished" in train("sft", **options)


@pytest.mark.slow
def test_run_yaml_and_the_first_command_both_go_on_from_a_stock_checkpoint(
    train, cli, settings, tokens, data, tmp_path
):
    stock_trainer("sft", settings("sft"), tokens(data["sft"]), False, save_steps=2).train()
    options = {"resume_from_checkpoint": tmp_path / "run-stock/checkpoint-2", "learning_rate": 0.5}
    assert spawn("sft", settings("sft", **options), fault=("step", 1, KILL))[0] == [-signal.SIGKILL]
    assert "run-stock/checkpoint-2" in cli("sft", config=tmp_path / "run/run.yaml")
    shutil.rmtree(tmp_path / "run")
    train("sft", **options)
    assert "finished" in cli("sft", config=tmp_path / "run/run.yaml")
    assert "checkpoint-4" in cli("sft", config=tmp_path / "run/run.yaml", max_steps=5)
    assert "checkpoint-5" in train("sft", max_steps=6, **options)
    assert "learning_rate: 0.001" in (tmp_path / "run/run.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("steps", [5, 7])
def test_a_run_can_be_shortened_to_any_step_that_it_has_not_passed(steps, train, settings, tmp_path):
    options = {"lr_scheduler_type": "constant"}
    spawn("sft", settings("sft", max_steps=4000, **options), fault=("step", 5, [signal.SIGTERM]))
    assert "step 5" in train("sft", status=2, max_steps=4, **options)
    assert "shortening" in train("sft", max_steps=steps, **options).lower()
    train("sft", max_steps=steps, output_dir=tmp_path / "whole", **options)
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_a_lengthened_run_follows_its_new_schedule_and_keeps_a_chosen_checkpoint(train, tmp_path):
    train("sft", max_steps=2, save_steps=1)
    train("sft", save_steps=1, save_total_limit=1, resume_from_checkpoint=tmp_path / "run/checkpoint-2")
    assert tiny.logged(tmp_path / "run", "learning_rate") == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    assert {path.name for path in (tmp_path / "run").glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-4"}


@pytest.mark.slow
def test_a_killed_or_failed_merge_leaves_nothing_after_the_next(train, cli, settings, tmp_path):
    values = settings("sft", use_peft=True, merge_adapter=True)
    merge = {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "out/merged"}
    for command, options in {"sft": values, "merge": merge}.items():
        assert spawn(command, options, fault=("merged", 1, KILL))[0] == [-signal.SIGKILL]
        statuses, printed = spawn(command, options, fault=("merging", 1, ["full disk"]))
        assert statuses == [1] and "MB" in printed and "Traceback" not in printed
        cli(command, **options)
    assert os.listdir(tmp_path / "out") == ["merged"]
    assert sorted(os.listdir(tmp_path / "run/.recipes")) == ["eval_data.json", "lock", "written", "written.json"]
    tiny.assert_same_weights(tmp_path / "run/merged", tmp_path / "out/merged")


def note_workers(*_):
    print("workers:", json.dumps([child.pid for child in psutil.Process().children()]), flush=True)


@pytest.mark.slow
def test_a_kill_while_tokenising_leaves_no_worker_and_no_half_entry(train, settings, tmp_path):
    options = {"dataset_name": tiny.write_rows(tmp_path / "a.jsonl", tiny.rows("sft", 3500)), "cache_dir": tmp_path}
    _, printed = spawn("sft", settings("sft", dataset_num_proc=2, **options), fault=("row", 1, [note_workers, *KILL]))
    workers = json.loads(printed.partition("workers:")[2].splitlines()[0])
    assert len(workers) == 2
    for pid in workers:
        with suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 60
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    train("sft", dry_run=True, cache_dir=tmp_path)
    assert all((entry / "checksums.json").exists() for entry in tmp_path.glob("finetune-recipes/*/"))


@pytest.mark.slow
def test_a_full_disk_while_packing_is_a_message(settings, tmp_path):
    options = {"dataset_name": tiny.write_rows(tmp_path / "a.jsonl", tiny.rows("sft", 900)), "cache_dir": tmp_path}
    statuses, printed = spawn("sft", settings("sft", packing=True, **options), fault=("tokenised", 1, ["full disk"]))
    assert statuses == [1] and "--cache_dir" in printed and "Traceback" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_files_follow_the_umask(umask, train, cli, tmp_path):
    earlier = os.umask(umask)
    try:
        train("dpo", use_peft=True, merge_adapter=True, cache_dir=tmp_path / "cache")
        cli("merge", tmp_path / "run", output_dir=tmp_path / "merged")
    finally:
        os.umask(earlier)
    modes = {str(path): path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    assert {name: oct(mode) for name, mode in modes.items() if mode not in (0o666 & ~umask, 0o777 & ~umask)} == {}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_no_token_is_written_and_no_local_path_pushed(lora, hub, settings, cli, models, tmp_path, monkeypatch):
    base, template = models(), tmp_path / "chat.jinja"
    template.write_text(tiny.CHATML)
    (config := tmp_path / "a.yaml").write_text("env: {MY_TOKEN: hf_SECRET}")
    monkeypatch.setenv("MY_TOKEN", "")
    options = {"push_to_hub": True, "hub_token": WRITE_TOKEN, "hub_strategy": "all_checkpoints", "config": config}
    options |= {"model_init_kwargs": {"token": "hf_otherSECRET"}, "ref_model_name_or_path": base, "use_peft": lora}
    options |= {"load_best_model_at_end": True, "eval_steps": 2, "streaming": True, "chat_template": template}
    values = settings("dpo", max_length=24, cut_long_rows=True, **options)
    monkeypatch.setattr(sys, "argv", ["recipes", "dpo", *tiny.flags(values)])
    printed = cli("dpo", **values)
    assert "SECRET" not in printed + str(sys.argv)  # trackers record the command line
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == [config]
    if lora:
        assert "recipes merge" in printed
        cli("merge", tmp_path / "run", output_dir=tmp_path / "merged")
        cli("push", tmp_path / "merged", hub_token=WRITE_TOKEN)
        assert "model.safetensors" in hub.repos["me/merged"]["main"] and not list(tmp_path.glob("merged/.*"))
    root = os.path.commonpath([tmp_path, base]).encode()
    pushed = [entry for branches in hub.repos.values() for entry in branches["main"].items()]
    assert "checkpoint-4/trainer_state.json" in dict(pushed) and not any(b"SECRET" in content for _, content in pushed)
    assert {name.rpartition("/")[2] for name, content in pushed if root in content} == (
        {"adapter_config.json"} if lora else set()
    )
    shutil.rmtree(tmp_path / "run")
    assert "checkpoint-4" in cli("dpo", **values | {"max_steps": 5})  # its checksums are those of what was pushed
    load("dpo", tmp_path / "run")


@pytest.mark.slow
def test_a_record_that_a_kill_left_half_written_is_removed(train, tmp_path):
    train("dpo", max_steps=2)
    partial = tmp_path / "run/.recipes/written/.checkpoint-1.json.partial"
    partial.write_text('{"files": {"check')
    train("dpo")
    assert not partial.exists()
