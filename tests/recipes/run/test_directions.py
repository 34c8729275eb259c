"""Each metric knows whether lower is better, wherever a best model or trial is chosen."""

from importlib import import_module

import pytest

from recipes import grpo, sft, sweep
from recipes.run import run
from recipes.scoring.built_in import ToolCallMatch

from support import tiny
from support.printed_lines import has_line
from support.tools import call, log

WRONG_TOOL = "tool_call_match/wrong_tool"
ERRORS = ("no_call", "needless_call", "wrong_tool", "wrong_arguments", "unreadable")
LOWER_IS_BETTER = {
    *("loss", "preference_loss", "perplexity", "entropy", "kl", "divergence", "rewards/rejected"),
    *("groups_without_advantage", "completions/clipped_ratio"),
    *(f"tool_call_match/{error}" for error in ERRORS),
}


@pytest.fixture
def logs(models, tmp_path):
    """Return the settings of a run that scores tool calls."""
    path = tiny.write_rows(tmp_path / "logs.jsonl", [log(word, call("look", word=word)) for word in tiny.WORDS[:4]])
    data = {"dataset_name": path, "eval_dataset_name": path, "max_length": None}
    return data | {"model_name_or_path": models(max_position_embeddings=2048), "metrics": "tool_call_match"}


@pytest.fixture
def wrong_tool_shares(monkeypatch):
    """Return a function that sets the share of wrong tools for each evaluation in turn."""

    def script(*shares):
        def scores(_, questions, answers, context):
            share = waiting.pop(0)
            errors = {f"tool_call_match/{error}": 0 for error in ERRORS} | {WRONG_TOOL: share}
            return [{"tool_call_match": 0} | errors for _ in questions]

        waiting = list(shares)
        monkeypatch.setattr(ToolCallMatch, "__call__", scores)

    return script


@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_every_metric_of_a_recipe_has_its_direction(recipe):
    for metric in import_module(f"recipes.{recipe}").RECIPE.metrics:
        assert metric.higher_is_better == (metric.name not in LOWER_IS_BETTER), metric.name


def test_the_step_with_the_fewest_errors_is_kept_and_stops_the_run(logs, wrong_tool_shares, train, tmp_path):
    wrong_tool_shares(1.0, 0.5, 0.25, 0.75, 1.0, 0.25, 0.25, 0.25)
    options = {"metric_for_best_model": WRONG_TOOL, "early_stopping_patience": 2, "eval_steps": 1, "max_new_tokens": 1}
    printed = train("sft", **logs | options, max_steps=6)
    assert has_line(printed, "early", "step 4")
    for text in (printed, (tmp_path / "run/README.md").read_text()):
        assert has_line(text, "kept", "step 2", 4, f"eval_{WRONG_TOOL}", "lowest")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "run/checkpoint-2")


@pytest.mark.slow
def test_a_sweep_ranks_the_trial_with_the_fewest_errors_first(logs, wrong_tool_shares, settings, tmp_path):
    wrong_tool_shares(*[0.75] * 2, *[0.25] * 2, *[0.5] * 2)  # Each trial is evaluated before and after training.
    options = {"metric_for_best_model": WRONG_TOOL, "max_steps": 1, "max_new_tokens": 1, "learning_rate": None}
    sweep.run("sft", grid={"learning_rate": [1e-4, 1e-3, 1e-2]}, **settings("sft", **logs | options))
    scores = [trial["score"] for trial in tiny.read_json(tmp_path, "run/sweep.json")["trials"]]
    assert scores == sorted(set(scores)) and len(scores) > 1


def neg_perplexity(completions):
    return [0.0] * len(completions)


def test_a_functions_name_does_not_decide_and_the_user_may(settings):
    values = settings("sft", metrics=neg_perplexity, metric_for_best_model="neg_perplexity", max_new_tokens=1)
    trainer = sft.build(values | {"max_steps": 1})
    trainer.train()
    assert trainer.args.greater_is_better is True
    assert run(sft.RECIPE, values, greater_is_better=False, dry_run=True)["settings"]["greater_is_better"] is False


def test_a_reward_with_a_negative_weight_is_better_when_lower(settings):
    options = {"reward_funcs": ["exact_match", tiny.letters], "reward_weights": [1, -1], "dry_run": True}
    for name, expected in {"rewards/exact_match/mean": True, "rewards/letters/mean": False, "reward": True}.items():
        plan = run(grpo.RECIPE, settings("grpo", **options, metric_for_best_model=name))
        assert plan["settings"]["greater_is_better"] is expected


def test_a_run_that_started_in_the_other_direction_resumes_and_says_so(logs, train, tmp_path):
    options = logs | {"metric_for_best_model": WRONG_TOOL, "load_best_model_at_end": True, "max_new_tokens": 1}
    train("sft", **options, max_steps=1, greater_is_better=True)
    printed = train("sft", **options, max_steps=2)
    assert "Resuming" in printed and has_line(printed, "highest", f"eval_{WRONG_TOOL}", "--output_dir")
