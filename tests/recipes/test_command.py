"""All commands take their arguments, and refuse them, in the same way."""

import pytest

from support import tiny
from support.stand_in_hub import WRITE_TOKEN


@pytest.mark.slow
@pytest.mark.parametrize("flag", [[], ["--model_name_or_path"]])
def test_the_model_is_a_positional_argument_or_a_flag(flag, cli, settings, models, data, hub, tmp_path):
    run = tmp_path / "run"
    cli("sft", *flag, models(), **settings("sft", model_name_or_path=None, use_peft=True, max_steps=1))
    cli("merge", *flag, run, output_dir=tmp_path / "merged")
    cli("push", *flag, run, hub_token=WRITE_TOKEN)
    assert hub.commits == [("me/run", "main")]
    cli("evaluate", *flag, run, tmp_path / "merged", dataset_name=data["sft"], output_dir=tmp_path)
    adapter, merged = (model["metrics"] for model in tiny.read_json(tmp_path, "evaluation.json")["models"].values())
    assert adapter["perplexity"]["value"] == pytest.approx(merged["perplexity"]["value"], rel=1e-4)
    answers = {cli("generate", *flag, name, prompt="why", max_new_tokens=4) for name in (run, tmp_path / "merged")}
    assert len(answers) == 1


@pytest.mark.parametrize("command", ["sft", "evaluate", "generate", "merge", "push"])
def test_mistakes_get_the_same_message(command, cli):
    assert "--model_name_or_path" in cli(command, model_name_or_pth="a", status=2)
    assert "'b'" in cli(command, "b", model_name_or_path="a", status=2)
    assert f"\n  recipes {command} " in cli(command, "--help")  # the example
    if command != "sft":  # or `recipes push $UNSET` would pass in a script
        assert "--model_name_or_path" in cli(command, status=2)


@pytest.mark.parametrize("command", ["sft", "evaluate"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle_buffer_size": 5}, ["--shuffle_buffer_size", "--streaming"]),
        ({"max_eval_samples": 0}, ["--max_eval_samples", "0"]),
        ({"per_device_eval_batch_size": -1}, ["--per_device_eval_batch_size", "-1"]),
        ({"eval_fraction": 0.1, "eval_dataset_name": "b"}, ["--eval_fraction"]),
        ({"max_dropped_fraction": 2}, ["--max_dropped_fraction"]),
        ({"encoding": "klingon"}, ["--encoding", "klingon"]),
        ({"encoding": "hex"}, ["--encoding", "hex"]),
    ],
)
def test_data_settings_get_the_same_checks(command, options, expected, cli, tmp_path):
    printed = cli(command, "model", dataset_name="a", output_dir=tmp_path, status=2, **options)
    assert [fact for fact in expected if fact not in printed] == []
