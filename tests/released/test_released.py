"""What a release stored still opens, and what was written against it still runs. `record.py` made the archives."""

import importlib
import inspect
import itertools
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from callbacks import last_verified_checkpoint
from recipes import compat

from support import tiny
from support.flags import flags_of
from support.stand_in_hub import WRITE_TOKEN
from support.stock import load

HERE = Path(__file__).parent
RECIPES = ("sft", "dpo", "reward", "clm", "kto", "grpo", "distill")
VARIANTS = ("full", "lora", "streamed")
TABLES = ("sft-csv", "sft-workbook")
RUNS = [
    *(("f59108e", f"{recipe}-{variant}") for recipe in (*RECIPES, "rloo") for variant in VARIANTS),
    *(("318cec4", f"{recipe}-{variant}") for recipe in RECIPES[:4] for variant in VARIANTS),
    *(("8998574", f"{recipe}-{variant}") for recipe in RECIPES for variant in VARIANTS),
]
TABLE_RUNS = [
    ("318cec4-tables", "sft-csv"),
    *((release, name) for release in ("8998574", "f59108e") for name in (*TABLES, "sft-markers")),
]
FEATURE_RUNS = [
    ("f59108e-features", name)
    for name in ("sft-classifier", "sft-chats", "sft-streamed", "dpo-pairs", "sft-defaults", "sft-tools", "sft-images")
]
# With the exit status of a new run from the same flags.
EARLIER_DEFAULTS = {"sft-sampled": 0, "sft-long": 2, "dpo-long": 2}
ADDED_TO_THE_TASK = ("end_tokens", "tools", "uses_images")  # A resumed run's recipe.json gains these.
ROUNDING = 2e-5  # the runs were recorded on another CPU; a step moves a weight by up to 1e-2
SIGNATURES = {
    **{f"recipes.{recipe}.build": "settings overrides" for recipe in RECIPES},
    "recipes.run.run": "recipe settings overrides",
    "recipes.run.lifecycle.run_command": "recipe argv",
    "callbacks.PerplexityCallback": "",
    "callbacks.SamplesCallback": "prompts max_new_tokens",
    "callbacks.StopOnSignal": "",
    "callbacks.DivergenceGuard": "loss_sum",
    "trainers.compute_entropy": "logits",
    "trainers.get_response_log_probs": "model input_ids labels return_token_entropy",
    "trainers.masked_normalize": "tensor mask dim normalize_constant",
    "trainers.tokenize_prompt_and_output": "prompts outputs tokenizer",
    "trainers.sft_microbatch_train_step": (
        "policy_log_probs response_mask gradient_accumulation_steps normalize_constant"
    ),
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and "lock" not in path.name}


def without_wording(stored_file):
    """Replace the sentences of a data report, which any release may reword, by what they count."""
    for split in (stored_file.get("train"), stored_file.get("eval")):
        if isinstance(split, dict) and "notes" in split:
            split["notes"] = len(split["notes"])
            split["adapted"] = list(split.get("adapted", {}).values())
    return stored_file


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [*RUNS, *TABLE_RUNS, *FEATURE_RUNS])
def test_a_stopped_run_resumes_to_the_releases_weights(name, stored, rewards_as_then, cli, has_line):
    printed = cli(name.partition("-")[0], *stored[name], output_dir=f"stopped/{name}")
    assert has_line(printed, "Resuming", f"stopped/{name}/checkpoint-3")
    assert tiny.logged(f"stopped/{name}", "earlier_eval_loss") == []  # its evaluations still count
    tiny.assert_same_weights(f"stopped/{name}", f"finished/{name}", ROUNDING)
    resumed, whole = (tiny.read_json(state, name, "all_results.json") for state in ("stopped", "finished"))
    names = [key for key in whole if not key.endswith(("runtime", "second", "flos", "num_tokens", "preparation_time"))]
    assert has_line(printed, "0.1.0", "`completions`") == ("--reward_funcs" in stored[name])
    assert {key: resumed[key] for key in names} == pytest.approx({key: whole[key] for key in names}, rel=1e-3, abs=1e-5)
    for file in ("recipe.json", "data_report.json"):
        now, then = (tiny.read_json(state, name, file) for state in ("stopped", "finished"))
        assert now.pop("release", "0.1.0") == "0.1.0"
        if file == "recipe.json":
            now = {key: value for key, value in now.items() if key in then or key not in ADDED_TO_THE_TASK}
            if "base_weights" in then:  # Without a value it is now left out, which reads the same.
                now.setdefault("base_weights", None)
        assert without_wording(now) == without_wording(then) | {"format_version": 3}


@pytest.mark.slow
@pytest.mark.parametrize("release", ["8998574-defaults"])
@pytest.mark.parametrize("name", EARLIER_DEFAULTS)
def test_a_run_keeps_the_defaults_that_it_started_with_and_a_new_one_gets_todays(name, stored, cli, trains_nothing):
    recipe = name.partition("-")[0]
    assert "Resuming" in cli(recipe, *stored[name], output_dir=f"stopped/{name}")
    assert tiny.logged(f"stopped/{name}", "earlier_eval_loss") == []
    tiny.assert_same_weights(f"stopped/{name}", f"finished/{name}", ROUNDING)
    assert trains_nothing(f"stopped/{name}", recipe, config=f"stopped/{name}/run.yaml")
    status = EARLIER_DEFAULTS[name]
    cli(recipe, *stored[name], output_dir="new", status=status)
    if not status:
        assert (
            tiny.read_json("new/run_state.json")["identity"]["train data"]
            != (tiny.read_json("finished", name, "run_state.json")["identity"]["train data"])
        )


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_run_yaml_finds_the_run_finished_repeats_it_and_lengthens_it(
    name, stored, rewards_as_then, cli, trains_nothing
):
    recipe, config = name.partition("-")[0], f"finished/{name}/run.yaml"
    then = tiny.read_json("finished", name, "run_state.json")["identity"]
    assert trains_nothing(f"finished/{name}", recipe, config=config)
    cli(recipe, config=config, output_dir="again")
    tiny.assert_same_weights("again", f"finished/{name}", ROUNDING)
    # Whatever told two runs apart then still does.
    now = tiny.read_json("again/run_state.json")["identity"]
    assert {key for key in then if now.get(key) != then[key]} <= {"tokenisation", "model rules", "rules"}
    assert "checkpoint-8" in cli(recipe, config=config, max_steps=9)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_finished_run_evaluates_as_it_did(name, stored, cli):
    data = f"data/{name.partition('-')[0]}"
    cli("evaluate", model_name_or_path=f"finished/{name}", dataset_name=data, max_length=48, output_dir="now")
    then, now = (
        tiny.read_json(folder, "evaluation.json")["models"][f"finished/{name}"]["metrics"]
        for folder in (f"evaluated/{name}", "now")
    )
    for metric, estimate in then.items():
        assert now[metric]["value"] == pytest.approx(estimate["value"], rel=1e-4)
    rows_then, rows_now = (tiny.read_rows(f"{folder}/evaluation_rows.jsonl") for folder in (f"evaluated/{name}", "now"))
    for row_then, row_now in zip(rows_then, rows_now, strict=True):
        del row_then["prompt_key"]  # a hash that only groups the rows of one evaluation
        for key, value in row_then.items():
            assert row_now[key] == (pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["finished/{}-lora", "stopped/{}-lora/checkpoint-3"])
@pytest.mark.parametrize("recipe", RECIPES[:4])
def test_an_adapter_merges(recipe, folder, stored, cli):
    adapter, ids = Path(folder.format(recipe)), torch.tensor([[5, 40, 300, 7]])
    cli("merge", adapter, output_dir="merged")
    torch.testing.assert_close(load(recipe, Path("merged"))(ids).logits, load(recipe, adapter)(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "then", "now"), [("sft", 2e-4, 3e-4), ("clm", 2e-4, 3e-4), ("grpo", 2e-5, 1e-4)])
def test_a_run_keeps_the_learning_rate_that_was_the_default(recipe, then, now, train, tmp_path):
    """The archived runs name their rates, so this one is made to look like theirs."""
    options = {"use_peft": True, "save_steps": 2, "learning_rate": None}
    train(recipe, **options | {"learning_rate": then})
    for path in (tmp_path / "run/run_state.json", *tmp_path.glob("run/checkpoint-*/checkpoint.json")):
        stored = tiny.read_json(path)
        del stored["origin"], stored["release"]
        stored["identity"]["rules"] = "second release"
        path.write_text(json.dumps(stored | {"format_version": 2}))
    resumed = train(recipe, **options, dry_run=True)
    assert f"{then:g}" in resumed and f"{now:g}" not in resumed
    new = train(recipe, **options, dry_run=True, output_dir=tmp_path / "new")
    assert f"{now:g}" in new and f"{then:g}" not in new


@pytest.mark.slow
def test_a_folder_without_a_record_rotates_and_loses_nothing(stored, cli):
    run = Path("finished/sft-lora")
    (run / "README.md").write_text("my card")
    (run / "checkpoint-8/notes.txt").write_text("mine")
    cli("sft", config=run / "run.yaml", max_steps=12, save_steps=1, save_total_limit=1)
    assert (run / "kept-1/README.md").read_text() == "my card" and "max_steps: 12" in (run / "run.yaml").read_text()
    assert {path.name for path in run.glob("checkpoint-*")} == {"checkpoint-8", "checkpoint-12"}
    assert [path.name for path in (run / "checkpoint-8").iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_a_damaged_checkpoint_without_checksums_is_passed_over(stored, cli, has_line):
    optimizer = Path("stopped/sft-full/checkpoint-3/optimizer.pt")
    content = optimizer.read_bytes()
    optimizer.write_bytes(content[:9000] + bytes(512) + content[9512:])
    printed = cli("sft", *stored["sft-full"], output_dir="stopped/sft-full")
    assert has_line(printed, "checkpoint-3", "optimizer.pt")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["318cec4-tables"])
def test_a_run_whose_tokens_were_corrected_since_goes_on_unless_its_rows_have_changed(
    stored, cli, warns_of_other_tokens
):
    for state in ("stopped", "finished"):
        for name in ("sft-markers", "sft-workbook"):
            assert warns_of_other_tokens(cli("sft", *stored[name], output_dir=f"{state}/{name}"))
            assert tiny.read_json(state, name, "run_state.json")["finished"]
    assert not warns_of_other_tokens(cli("sft", *stored["sft-markers"], output_dir="stopped/sft-markers"))
    assert "--resume_with_changed_data" in cli(
        "sft", *stored["sft-csv"], output_dir="stopped/sft-csv", system_prompt="cat", status=2
    )
    assert tiny.read_json("stopped/sft-csv/run_state.json")["format_version"] == 1  # a refusal changes nothing
    rows = Path("data/rows.csv")
    rows.write_bytes(rows.read_bytes().replace(b"cat", b"dog"))
    assert "--resume_with_changed_data" in cli("sft", *stored["sft-csv"], output_dir="stopped/sft-csv", status=2)
    assert "Resuming" in cli("sft", *stored["sft-csv"], output_dir="stopped/sft-csv", resume_with_changed_data=True)


@pytest.mark.parametrize("release", ["8998574", "f59108e"])
def test_a_half_done_best_of_n_goes_on(stored, rewards_as_then, cli, has_line):
    command = tiny.read_json("index.json")["best of n"]
    assert has_line(cli(*command, output_file="sampled/half.jsonl"), 8, 22, "already")
    assert Path("sampled/half.jsonl").read_text() == Path("sampled/whole.jsonl").read_text()


@pytest.mark.parametrize("release", ["318cec4", "8998574", "f59108e"])
def test_a_dry_run_changes_nothing_and_an_upgrade_only_two_files(stored, cli):
    before = contents(folder := "stopped/sft-lora")
    cli("sft", *stored["sft-lora"], output_dir=folder, dry_run=True)
    assert contents(folder) == before
    compat.upgrade(folder)
    changed = [path for path, content in contents(folder).items() if before.get(path) != content]
    changed = [path for path in changed if ".recipes" not in path.parts]
    assert {path.name for path in changed} == {"run_state.json", "checkpoint.json"}
    assert {tiny.read_json(path)["format_version"] for path in changed} == {3}
    assert last_verified_checkpoint(folder) == f"{folder}/checkpoint-3"


@pytest.mark.slow
def test_a_first_release_checkpoint_on_the_hub_resumes_with_its_defaults(stored, hub, cli):
    files = Path("stopped/sft-full/checkpoint-3").iterdir()
    hub.repos["me/run"] = {"main": {f"last-checkpoint/{path.name}": path.read_bytes() for path in files}}
    push = {"push_to_hub": True, "hub_model_id": "me/run", "hub_strategy": "checkpoint", "hub_token": WRITE_TOKEN}
    assert "Resuming" in cli("sft", *stored["sft-full"], output_dir="fresh", **push)
    assert tiny.read_json("fresh/run_state.json")["origin"]["release"] == "0.1.0"
    tiny.assert_same_weights("fresh", "finished/sft-full", ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["318cec4", "8998574", "f59108e"])
def test_an_upgrade_that_is_killed_at_any_write_is_completed_by_the_next(stored, cli):
    def upgraded(name, dies_at=None):
        folder, syncs = shutil.copytree("stopped/sft-lora", name), []

        def die(_):
            if len(syncs) == dies_at:
                os._exit(9)
            syncs.append(None)

        if (child := os.fork()) == 0:
            # Every write is synced before its file gets its name, and then renamed.
            rename, os.fsync = os.replace, die
            os.replace = lambda *paths: (rename(*paths), die(None))
            compat.upgrade(folder)
            os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        compat.upgrade(folder)
        files = {path.relative_to(name): content for path, content in contents(name).items()}
        return was_killed, {path: content for path, content in files.items() if ".recipes" not in path.parts}

    _, expected = upgraded("whole")
    for write in itertools.count():
        was_killed, found = upgraded(f"killed{write}", write)
        assert found == expected
        if not was_killed:
            break
    assert write >= 4
    cli("sft", *stored["sft-lora"], output_dir="killed1")
    tiny.assert_same_weights("killed1", "finished/sft-lora", ROUNDING)
    assert not list(Path("killed1").glob("kept-*/checkpoint*"))


@pytest.mark.parametrize("release", ["8998574"])
def test_a_stock_checkpoint_is_not_taken_for_the_first_releases(stored, cli, has_line):
    checkpoint = shutil.copytree("stopped/sft-workbook/checkpoint-3", Path("stock/checkpoint-3"))
    (checkpoint / "checkpoint.json").unlink()
    assert has_line(cli("sft", *stored["sft-workbook"], output_dir="stock"), checkpoint, "Trainer")
    tiny.assert_same_weights("stock", "finished/sft-workbook", ROUNDING)


@pytest.mark.parametrize("release", ["318cec4", "8998574", "f59108e"])
def test_every_flag_is_still_accepted(release, unpacked):
    for command, flags in tiny.read_json(unpacked, release, "index.json")["flags"].items():
        assert set(flags) - flags_of(command) == set(), command


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_functions_keep_their_parameters(name):
    module, _, attribute = name.rpartition(".")
    parameters = list(inspect.signature(getattr(importlib.import_module(module), attribute)).parameters.values())
    released = SIGNATURES[name].split()
    # A new keyword-only parameter stands before **overrides, and changes no call that worked.
    parameters.sort(key=lambda parameter: parameter.kind is parameter.KEYWORD_ONLY and parameter.name not in released)
    assert [parameter.name for parameter in parameters[: len(released)]] == released
    assert all(parameter.default is not parameter.empty for parameter in parameters[len(released) :])


def test_the_errors_keep_their_kinds():
    from trainers import Refusal, RunFailure

    assert issubclass(Refusal, ValueError) and issubclass(RunFailure, RuntimeError)


@pytest.mark.slow
def test_the_example_recipe_runs_as_a_script(settings, tmp_path, monkeypatch, capsys):
    def run_script(**options):
        monkeypatch.setattr(sys, "argv", ["curious.py", *tiny.flags(settings("sft", **options))])
        runpy.run_path(str(HERE / "curious.py"), run_name="__main__")
        return tiny.read_json(options["output_dir"], "eval_results.json")["eval_entropy"]

    plain = run_script(entropy_bonus=0, compact="off", output_dir=tmp_path / "plain")
    assert run_script(entropy_bonus=5, output_dir=tmp_path / "curious") > plain
    assert "python curious.py" in (tmp_path / "curious/README.md").read_text()
    with pytest.raises(SystemExit):  # it has sft's checks too
        run_script(packing=True, packing_strategy="wrapped", output_dir=tmp_path / "refused")
    assert "--packing_strategy" in capsys.readouterr().err
