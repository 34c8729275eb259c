"""What every registered recipe does. A new one needs only its rows in `tiny.rows`."""

import importlib
import io
import re
import shlex
import signal

import pytest
import torch
import yaml
from matplotlib.image import imread

from support import tiny
from support.printed_lines import has_line
from support.processes import spawn
from support.stand_in_hub import WRITE_TOKEN
from support.stock import load

# Two recipes stand for the others in `make test`.
RECIPES = [name if name in ("sft", "dpo") else pytest.param(name, marks=pytest.mark.slow) for name in tiny.RECIPES]
pytestmark = pytest.mark.parametrize("recipe", RECIPES)
LONG = {"max_steps": 13, "save_steps": 2}  # into a second epoch


def test_a_dry_run_shows_tokens_and_writes_nothing(recipe, train, tmp_path):
    printed = train(recipe, dry_run=True)
    assert re.search(r"\b22\b.*\b22\b", printed)  # the rows that were read, and those that were kept
    assert "Example 3" in printed and printed.count("[[") > 3
    assert not (tmp_path / "run").exists()


@pytest.mark.draws
def test_it_trains_reports_its_metrics_and_pushes_a_card_that_repeats_it(
    recipe, hub, train, cli, models, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, target in (("base", models()), ("teacher", models(seed=1)), ("rows", data[recipe])):
        (tmp_path / name).symlink_to(target)
    local = {"model_name_or_path": "base", "dataset_name": "rows", "output_dir": "run"}
    if recipe == "distill":
        local["teacher_model_name_or_path"] = "teacher"
    train(recipe, use_peft=True, lora_r=4, learning_rate=None, push_to_hub=True, hub_token=WRITE_TOKEN, **local)
    assert any("lora_B" in name and weight.any() for name, weight in load(recipe, tmp_path / "run").named_parameters())
    metrics, results = (
        importlib.import_module(f"recipes.{recipe}").RECIPE.metrics,
        tiny.read_json("run/eval_results.json"),
    )
    assert {f"eval_{metric.name}" for metric in metrics if metric.is_evaluated} <= results.keys()

    pushed = hub.repos["me/run"]["main"]
    assert pushed["adapter_model.safetensors"] == (tmp_path / "run/adapter_model.safetensors").read_bytes()
    assert imread(io.BytesIO(pushed["curves.png"])).std() > 0.01  # it isn't blank
    card = pushed["README.md"].decode()
    shown = [f"eval_{metric.name}" for metric in metrics if metric.shown in ("table", "curve")]
    assert shown and all(f"| {name} | " in card and f" | {results[name]:.4f} |" in card for name in shown)
    command = shlex.split(card.partition("```bash\n")[2].partition("```")[0].replace("\\\n", ""))
    cli(*command[1:], output_dir="from_card")
    tiny.assert_same_weights("run", "from_card")

    assert yaml.safe_load((tmp_path / "run/run.yaml").read_text())["format_version"] == 3
    assert has_line(cli(recipe, "run/run.yaml"), "already")
    cli(recipe, config="run/run.yaml", output_dir="from_yaml", push_to_hub=False)
    tiny.assert_same_weights("run", "from_yaml")
    assert (tmp_path / "from_yaml/eval_results.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "streaming", "saved"),
    [
        (1, False, 6),
        (2, True, 6),
        (2, False, 14),  # inside a later epoch, in every recipe
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(recipe, processes, streaming, saved, settings, tmp_path):
    length = LONG | {"max_steps": saved + 7}
    values = settings(recipe, **length, streaming=streaming, per_device_train_batch_size=4 // processes)
    statuses, printed = spawn(recipe, values | {"output_dir": tmp_path / "whole"}, processes)
    assert statuses == [0] * processes, printed
    assert spawn(recipe, values, processes, fault=("step", saved + 2, [signal.SIGKILL]))[0][-1] == -signal.SIGKILL
    statuses, printed = spawn(recipe, values, processes)
    assert statuses == [0] * processes and has_line(printed, "Resuming", tmp_path / f"run/checkpoint-{saved}"), printed
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert tiny.logged(tmp_path / "run") == pytest.approx(tiny.logged(tmp_path / "whole"))


def test_every_training_pass_takes_the_compact_path(recipe, settings):
    trainer = importlib.import_module(f"recipes.{recipe}").build(settings(recipe, max_steps=2, do_eval=False))
    passes = []

    def note(_, __, kwargs):
        if torch.is_grad_enabled():
            passes.append("compact_layout" in kwargs)

    trainer.model.base_model.layers[0].self_attn.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    assert passes and (all(passes) or recipe == "clm")  # whose full blocks have nothing to skip
