import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

import recipes
from recipes import sweep
from recipes.evaluation import intervals
from recipes.sweeps import processes, ranking, sweeping
from trainers import Refusal, RunFailure
from trainers.reference import ReferenceTableMixin

from support import tiny
from support.stand_in_hub import WRITE_TOKEN

ROOT = Path(__file__).parents[2]
RATES = {"learning_rate": [1e-4, 1e-2]}


class Steps(TrainerCallback):
    """Counts the steps that are trained, and raises `fault` at one."""

    def __init__(self, fault=None, at=0):
        self.count, self.fault, self.at = 0, fault, at

    def on_step_end(self, *_, **__):
        self.count += 1
        if self.count == self.at:
            raise self.fault


@pytest.fixture
def values(settings, tmp_path):
    """With 24 eval prompts, which is enough for intervals."""

    def make(recipe="sft", **overrides):
        held_out = tiny.write_rows(tmp_path / "held_out.jsonl", tiny.rows(recipe, 24, seed=2))
        own = {"learning_rate": None, "eval_dataset_name": held_out, "output_dir": tmp_path / "sweep"}
        return settings(recipe, **own | overrides)

    return make


@pytest.mark.slow
@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_each_recipe_is_ranked_with_paired_intervals_and_its_best_is_the_plain_run(recipe, values, train, tmp_path):
    found = sweep.run(recipe, RATES, **values(recipe))
    best, other = found["trials"]
    assert (best["score"] > other["score"]) == (recipe in tiny.REWARDED)
    difference = other["difference_from_best"]
    assert difference["low"] < difference["value"] == other["score"] - best["score"] < difference["high"]
    for trial in found["trials"]:  # the prompts' parts add up to each metric that the run reports
        for name, parts in tiny.read_json(tmp_path, "sweep", trial["name"], "evaluations/step-4.json")[
            "metrics"
        ].items():
            mean = sum(parts["sums"]) / sum(parts["counts"])
            expected = trial["metrics"][f"eval_{name}"]
            assert (math.exp(mean) if name == "perplexity" else mean) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    train(recipe, **values(recipe, output_dir=tmp_path / "plain", **best["values"]))
    tiny.assert_same_weights(tmp_path / "sweep/best", tmp_path / "plain")
    assert found == tiny.read_json(tmp_path, "sweep/sweep.json")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"train_sampling_strategy": "group_by_length"}])
def test_the_interval_is_that_of_each_prompts_own_loss(options, values, tokens, tmp_path):
    rows = tiny.rows("sft", 24, seed=2)
    rows += [row | {"answer": "cat " + row["answer"]} for row in rows[:9]]
    path = tiny.write_rows(tmp_path / "repeats.jsonl", rows)
    best, other = sweep.run("sft", RATES, **values(eval_dataset_name=path, **options))["trials"]
    records, estimates = tokens(path), []
    for trial in (other, best):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "sweep" / trial["name"])
        sums, counts = zip(*(tiny.log_prob(model, *tiny.labelled(record)) for record in records), strict=True)
        estimates.append(intervals.perplexity(-np.array(sums), counts, [*range(24), *range(9)], 0))
    expected, found = estimates[0].minus(estimates[1], 0), other["difference_from_best"]
    assert found["value"] == pytest.approx(expected.value, rel=1e-4)
    assert found["high"] - found["low"] == pytest.approx(expected.high - expected.low, rel=0.1)
    parts = tiny.read_json(tmp_path, "sweep/best/evaluations/step-4.json")["metrics"]["perplexity"]
    _, prompt = np.unique(np.array(parts["prompts"], np.uint64), return_inverse=True)
    by_prompt = np.bincount([*range(24), *range(9)], -np.array(sums))
    assert sorted(np.bincount(prompt, parts["sums"])) == pytest.approx(sorted(by_prompt), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dpo", "reward"])
def test_the_preference_loss_is_the_default_loss(recipe, train, tmp_path):
    train(recipe, per_device_eval_batch_size=1, learning_rate=1e-2)
    results = tiny.read_json(tmp_path, "run/eval_results.json")
    assert results["eval_preference_loss"] == pytest.approx(results["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_scorer_ranks_the_trials_and_the_kept_step_is_compared(values):
    options = {"metrics": tiny.letters, "max_new_tokens": 4, "eval_steps": 1, "load_best_model_at_end": True}
    found = sweep.run("sft", RATES, **values(**options, metric_for_best_model="letters"))
    best, other = found["trials"]
    assert found["metric"] == "letters" and best["score"] > other["score"]
    difference = other["difference_from_best"]
    assert difference["low"] < difference["value"] < difference["high"]


@pytest.mark.slow
def test_nothing_is_trained_twice(values, tmp_path):
    steps = Steps(KeyboardInterrupt(), at=7)
    with pytest.raises(KeyboardInterrupt):
        sweep.run("sft", RATES, **values(save_steps=2), callbacks=[steps])
    assert steps.count == 7
    sweep.run("sft", RATES, **values(save_steps=2), callbacks=[steps])
    assert steps.count == 9  # the one step after the checkpoint is lost
    found = sweep.run(
        "sft", {"learning_rate": ["0.0001", 1e-2, 3e-2], "weight_decay": [0]}, **values(save_steps=2), callbacks=[steps]
    )
    assert steps.count == 13 and len(found["trials"]) == 3
    assert os.readlink(tmp_path / "sweep/best") == found["best"]
    sweep.run("sft", RATES, **values(overwrite_output_dir=True), callbacks=[steps])
    assert steps.count == 21


@pytest.mark.slow
def test_a_mixture_that_holds_nothing_out_follows_no_other_trials_split(values, data, capsys, tmp_path):
    mixture = {"datasets": [{"id": str(data["sft"] / "train.jsonl")}]}
    options = values(dataset_name=None, dataset_mixture=mixture)
    sweep.run("sft", {"learning_rate": [1e-4]}, **options)
    sweep.run("sft", RATES, **options)
    assert "hold_out_like" not in "".join(capsys.readouterr())
    assert len(list(tmp_path.glob("sweep/*=*/run.yaml"))) == 2


@pytest.mark.slow
def test_failed_trials_are_recorded_and_only_a_lack_of_memory_is_tried_again(values, capsys):
    grid, steps = {"learning_rate": [1e-3, 1e30, 1e-2]}, Steps(torch.OutOfMemoryError("out of memory"), at=1)
    found = sweep.run("sft", grid, **values(), callbacks=[steps])
    assert [trial["status"] for trial in found["trials"]] == ["finished", "failed", "diverged"]
    assert "memory" in found["trials"][1]["error"] and not any("edge" in line for line in found["cautions"])
    before = steps.count
    found = sweep.run("sft", grid, **values(), callbacks=[steps])
    assert [trial["status"] for trial in found["trials"]] == ["finished", "finished", "diverged"]
    assert steps.count == before + 4
    with pytest.raises(RunFailure, match="No trial"):
        sweep.run("sft", {"learning_rate": [1e30]}, **values())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dpo", "kto"])
def test_the_trials_share_the_split_the_tokens_and_the_reference(recipe, values, monkeypatch, tmp_path):
    passes, score = [], ReferenceTableMixin._reference_log_probs
    monkeypatch.setattr(ReferenceTableMixin, "_reference_log_probs", lambda *args: passes.append(1) or score(*args))
    options = values(recipe, eval_dataset_name=None, eval_rows=6, use_peft=True, cache_dir=tmp_path / "cache")
    sweep.run(recipe, RATES | {"lora_r": [2, 4]}, **options)
    assert len(passes) == 4 + 2  # one trial's batches
    assert len(list((tmp_path / "cache").rglob("tokens.arrow"))) == 2
    assert len({path.read_bytes() for path in (tmp_path / "sweep").glob("*=*/train_rows.fingerprints")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "grid", "options", "message"),
    [
        ("sft", {"lora_r": [4, 0]}, {"use_peft": True}, "lora_r=0.*--lora_r"),
        ("sft", {"lora_r": [4]}, {}, "--lora_r.*--use_peft"),
        ("sft", {"learning_rat": [1]}, {}, "learning_rat.*learning_rate"),
        ("sft", {"learning_rate": ["fast"]}, {}, "--learning_rate.*fast"),
        ("sft", {"system_prompt": ["red", "blue"]}, {}, "system_prompt=red.*system_prompt=blue"),
        ("sft", {"max_steps": [1, 2]}, {}, "--max_steps.*grid"),
        ("sft", {"output_dir": ["a"]}, {"output_dir": None, "dry_run": True}, "--output_dir.*grid"),
        ("sft", RATES, {"eval_dataset_name": None, "dataset_name": tiny.rows("sft", 4)}, "--eval_fraction"),
        ("sft", RATES, {"merge_adapter": True}, "--merge_adapter.*--use_peft"),
        ("sft", RATES, {"resume_from_checkpoint": "a"}, "--resume_from_checkpoint"),
        ("sft", {"num_train_epochs": [1, 2]}, {}, "--max_steps.*num_train_epochs"),
        ("sft", {"seed": [1, 2]}, {"eval_dataset_name": None, "eval_fraction": 0.3}, "seed=1.*seed=2.*--eval_fraction"),
        ("dpo", {"beta": [0.1, 1]}, {}, "--beta.*preference_loss"),
        ("distill", {"beta": [0, 1]}, {}, "--beta.*divergence"),
    ],
)
def test_what_cant_work_is_refused_before_anything_trains(recipe, grid, options, message, values, tmp_path):
    with pytest.raises(Refusal, match=message):
        sweep.run(recipe, grid, **values(recipe, **options))
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_finished_trials_with_other_settings_are_refused(values):
    sweep.run("sft", {"learning_rate": [1e-2]}, **values())
    steps = Steps()
    changes = {
        "4 steps.*6": {"max_steps": 6},
        "--weight_decay": {"weight_decay": 1},
        "evaluated.*--overwrite_output_dir": {"max_eval_samples": 3},
    }
    for message, change in changes.items():
        with pytest.raises(Refusal, match=message):
            sweep.run("sft", RATES, **values(**change), callbacks=[steps])
    assert steps.count == 0


@pytest.mark.slow
def test_seeds_differ_and_a_scorers_tie_goes_to_the_recipes_own_metric(values):
    for seeds in ([1, 2], [2, 1]):
        found = sweep.run("sft", {"seed": seeds}, **values(metrics="exact_match", max_new_tokens=1))
        best, other = (trial["metrics"] for trial in found["trials"])
        assert (
            best["eval_exact_match"] == other["eval_exact_match"] and best["eval_perplexity"] < other["eval_perplexity"]
        )


def test_without_a_grid_the_rates_lie_around_the_default(values, cli):
    printed = cli("sweep", "sft", **values(use_peft=True, dry_run=True))
    assert printed.split()[-7::2] == [f"learning_rate={rate}" for rate in (9e-5, 3e-4, 9e-4, 3e-3)]
    printed = cli(
        "sweep",
        "sft",
        "--grid",
        "lora_r=2,4",
        "--grid",
        "lora_target_modules=q_proj v_proj,all-linear",
        **values(use_peft=True, dry_run=True),
    )
    assert "the first of 4 trials" in printed


def test_the_cautions():
    def cautions(rates, low):
        differences = [{"difference_from_best": {"low": low, "high": 1}, "score": 1}] * 2
        entries = [
            {"name": str(rate), "values": {"learning_rate": rate}} | more
            for rate, more in zip(rates, [{}, *differences], strict=True)
        ]
        return " ".join(ranking.cautions(entries))

    assert "higher" in cautions([3, 1, 2], 0.5) and "lower" in cautions([1, 2, 3], 0.5)
    assert "edge" not in cautions([2, 1, 3], 0.5) and "can't be told" not in cautions([2, 1, 3], 0.5)
    assert "1 or 3" in cautions([2, 1, 3], -0.5) and "recipes evaluate" in cautions([2, 1, 3], 0.5)
    assert "chance" in cautions([2, 1, 3], None)


@pytest.mark.slow
@pytest.mark.draws
def test_only_the_best_is_pushed_and_it_works_as_a_run_folder(values, hub, cli, train, data, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    sweep.run("sft", RATES, **values(use_peft=True, push_to_hub=True, hub_model_id="me/swept", merge_adapter=True))
    best = tmp_path / "sweep/best"
    assert list(hub.repos) == ["me/swept"] and len(list((tmp_path / "sweep").glob("*=*/merged"))) == 1
    assert (
        hub.repos["me/swept"]["main"]["adapter_model.safetensors"] == (best / "adapter_model.safetensors").read_bytes()
    )
    assert (tmp_path / "sweep/curves.png").read_bytes().startswith(b"\x89PNG")
    cli("evaluate", best, dataset_name=data["sft"], output_dir=tmp_path / "evaluation")
    cli("generate", best, prompt="why", max_new_tokens=2)
    cli("merge", best, output_dir=tmp_path / "merged")
    cli("push", best, hub_model_id="me/again")
    train("dpo", model_name_or_path=best, use_peft=True)
    assert "finished" in cli("sft", config=best / "run.yaml", output_dir=best, push_to_hub=False)


@pytest.mark.slow
def test_each_gpu_takes_a_trial_and_a_killed_one_is_recorded(values, cli, monkeypatch, tmp_path):
    """The processes only note their GPU and when they ran, and the second is killed."""
    script = "import os, sys, time; print(os.environ['CUDA_VISIBLE_DEVICES'], time.time()); time.sleep(0.5); "
    script += "print(time.time(), flush=True); os.kill(os.getpid(), 9 * (sys.argv[1] == '1'))"
    start = subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda words, **how: start([sys.executable, "-c", script, words[-1]], **how)
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(sweeping, "visible_gpus", lambda gpus=processes.visible_gpus(): gpus)  # noqa: B008
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    printed = cli("sweep", "sft", status=1, grid="learning_rate=1,2,3", **values(use_cpu=None))
    logs = [(tmp_path / f"sweep/learning_rate={rate}/trial.log").read_text().split() for rate in (1, 2, 3)]
    assert [log[0] for log in logs[:2]] == ["5", "7"]
    assert float(logs[2][1]) > float(next(log for log in logs if log[0] == logs[2][0])[2])
    assert "learning_rate=2: It was killed" in printed


@pytest.mark.slow
def test_the_command_stops_with_a_checkpoint_and_goes_on(values, tmp_path):
    options = values(max_steps=150, logging_steps=1)
    command = [sys.executable, "-m", "recipes.sweep", "sft", "--grid", "learning_rate=1e-3,1e-2", *tiny.flags(options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        next(line for line in first.stdout if line.startswith("step 2:"))
        first.terminate()
        assert "Stopped at step" in first.stdout.read()
    assert first.returncode == 128 + signal.SIGTERM and not (tmp_path / "sweep/learning_rate=0.01").exists()
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("Resuming from") == 1 and "recipes evaluate" in printed
    whole = sweep.run("sft", {"learning_rate": [1e-3]}, **options | {"output_dir": tmp_path / "whole"})
    tiny.assert_same_weights(tmp_path / "whole/best", tmp_path / "sweep" / whole["best"])


@pytest.mark.slow
def test_the_slurm_script_submits_an_array_whose_tasks_share_one_reference_pass(values, monkeypatch, tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(
        """#!/bin/bash
if [ "$1" = --parsable ]; then
  for task in $(seq ${3/-/ }); do SLURM_ARRAY_TASK_ID=$task bash "${@:4}" >&2 & done; wait; echo "12;cluster"
else
  echo "$2"; bash "${@:3}"
fi
"""
    )
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    command = [
        "bash",
        ROOT / "launch/slurm_sweep.sh",
        "dpo",
        "--grid",
        "learning_rate=1e-3,1e-2",
        *tiny.flags(values("dpo")),
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "afterany:12\n" in printed and "2 trials, 0 of them to train" in printed
    assert len(list((tmp_path / "sweep/reference_log_probs").glob("*.safetensors"))) == 2


def test_a_grid_replaces_a_configs_data_file_that_is_gone(cli, values, data, tmp_path):
    (tmp_path / "c.yaml").write_text("dataset_name: gone.jsonl")
    flags = values(dataset_name=None, config=tmp_path / "c.yaml", dry_run=True)
    assert "22 read" in cli("sweep", "sft", "--grid", f"dataset_name={data['sft'] / 'train.jsonl'}", **flags)


@pytest.mark.slow
def test_models_with_other_tokenizers_are_ranked_by_a_scorer_and_by_nothing_else(values, models, capsys):
    grid = {"model_name_or_path": [models(), models(style="pieces")]}
    options = values(model_name_or_path=None, max_steps=1)
    scored = options | {"metrics": "exact_match", "max_new_tokens": 1}
    for refused in (options, scored | {"metric_for_best_model": "perplexity"}):
        with pytest.raises(Refusal, match=r"perplexity.*--metrics exact_match"):
            sweep.run("sft", grid, **refused)

    for order in (grid["model_name_or_path"], grid["model_name_or_path"][::-1]):
        capsys.readouterr()
        found = sweep.run("sft", {"model_name_or_path": order}, **scored)
        best, other = found["trials"]
        assert found["metric"] == "exact_match" and best["score"] == other["score"]
        assert best["values"]["model_name_or_path"] == order[0]  # Perplexity doesn't break the tie.
        assert other["difference_from_best"]["low"] is not None
        assert "perplexity" not in capsys.readouterr().out.partition("difference from the best")[2]


@pytest.mark.slow
def test_a_scorer_cant_rank_trials_with_other_rows_or_right_answers(values):
    scored = {"metrics": "exact_match", "dry_run": True}
    with pytest.raises(Refusal, match=r"seed=1.*seed=2.*--eval_fraction"):
        sweep.run("sft", {"seed": [1, 2]}, **values(eval_dataset_name=None, eval_fraction=0.3, **scored))
    with pytest.raises(Refusal, match=r"answer_columns=answer.*answer_columns=question"):
        sweep.run("sft", {"answer_columns": ["answer", "question"]}, **values(prompt_template="{question}", **scored))
    assert len(sweep.run("sft", {"system_prompt": ["red", "blue"]}, **values(**scored))["trials"]) == 2


@pytest.mark.slow
def test_a_classifiers_sweep_is_ranked_by_accuracy_and_its_folder_means_its_best_run(
    values, cli, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = [{"Body": f"{pet} {number}", "Team": pet} for number in range(20) for pet in ("cat", "dog")]
    task = {"prompt_template": "Ticket: {Body}", "label_column": "Team", "use_peft": True, "merge_adapter": True}
    data = {"dataset_name": tiny.write_rows(tmp_path / "pets.jsonl", rows), "eval_dataset_name": None}
    found = sweep.run("sft", RATES, **values(output_dir="pets", **task, **data))
    best, other = found["trials"]
    assert found["metric"] == "accuracy" and best["score"] == best["metrics"]["eval_accuracy"] >= other["score"]

    printed = capsys.readouterr().out
    assert printed.count("Result:") == printed.count("Next:") == 1
    assert printed.splitlines()[-1].split()[:3] == ["recipes", "serve", "pets"]
    for folder in (f"pets/{best['name']}", f"pets/{best['name']}/merged"):
        card = Path(folder, "README.md").read_text()
        assert "\n# `pets`\n" in card and f'name = "{folder}"' in card

    cli("evaluate", "pets", output_dir="evaluation")
    *_, evaluated = tiny.read_json("evaluation/evaluation.json")["models"].values()
    assert evaluated["metrics"]["accuracy"]["value"] == pytest.approx(best["score"])
    [expected] = recipes.load("pets/best").predict(["cat"])
    assert recipes.load("pets").predict(["cat"]) == [expected]
    cli("generate", "pets", prompt="cat", output_file="answers.jsonl")
    assert tiny.read_rows("answers.jsonl")[0]["probability"] == pytest.approx(expected["probability"])
    cli("merge", "pets", output_dir="merged")
    tiny.assert_same_weights("merged", "pets/best/merged")
