"""`recipes.encode` gives the dry run's tokens to the stock trainers."""

import pytest
import trl
from datasets import load_from_disk
from transformers import AutoTokenizer

import recipes
from recipes.data.report import format_data_report
from trainers import Refusal

from support import templates, tiny

CONFIG = {"max_steps": 1, "per_device_train_batch_size": 2, "bf16": False, "use_cpu": True, "report_to": "none"}


def trainer_for(recipe, model, rows, tmp_path, **arguments):
    name = {"reward": "Reward"}.get(recipe, recipe.upper())
    config = getattr(trl, f"{name}Config")(tmp_path / "stock", **CONFIG | arguments.pop("config", {}))
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=rows, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("family", [None, "qwen3", "llama3", "deepseekv3"])
@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "reward"])
def test_the_stock_trainer_gets_the_dry_runs_tokens(recipe, family, models, tokens, tmp_path, capsys):
    model = models(style="pieces") if family is None else models(**templates.shipped(family))
    rows = tiny.rows(recipe, 8)
    dumped = tokens(rows, recipe, model_name_or_path=model, max_length=512)
    encoded = recipes.encode(rows, AutoTokenizer.from_pretrained(model), recipe=recipe)
    assert format_data_report(encoded.report) in capsys.readouterr().out
    assert encoded.report["train"]["rows_read"] == encoded.report["train"]["rows_kept"] == 8
    if recipe == "reward":
        dumped = [{side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in dumped]
    trainer = trainer_for(recipe, model, encoded.shuffle(seed=0), tmp_path)  # it stays exact when rows move
    given = [{name: row[name] for name in dumped[0]} for row in trainer.train_dataset]
    assert sorted(given, key=str) == sorted(dumped, key=str)
    assert trainer.train().training_loss > 0


def test_grpo_gets_prompts_and_its_rewards_the_rows_columns(models, tokens, tmp_path):
    rows, seen = [row | {"level": number} for number, row in enumerate(tiny.rows("sft", 4))], []

    def reward(prompts, reference, question, level, **_):
        seen.extend(zip(prompts, reference, question, level, strict=True))
        return level

    encoded = recipes.encode(rows, tiny.tokenizer(), recipe="grpo", max_completion_length=6)
    assert [row["prompt_ids"] for row in encoded] == [row["prompt_ids"] for row in tokens(rows, "grpo")]
    config = {"num_generations": 2, "max_completion_length": 2}
    trainer_for("grpo", models(), encoded, tmp_path, reward_funcs=reward, config=config).train()
    prompt, reference, question, level = seen[0]
    assert (prompt, reference) == ([tiny.turn("user", question)], rows[level]["answer"])


def test_rows_that_trl_would_tokenise_otherwise_are_counted():
    rows = tiny.rows("dpo", 9)
    rows[0]["chosen"][0]["content"] = "a <|im_end|> b"
    report = recipes.encode(rows, tiny.tokenizer(), recipe="dpo").report["train"]
    [(reason, dropped)] = report["dropped"].items()
    assert report["rows_kept"] == 8 and "TRL" in reason
    assert [location.rpartition(" ")[2] for location in dropped["examples"]] == ["1"]
    assert len(recipes.encode(rows, tiny.tokenizer(), recipe="reward")) == 9


def test_any_file_can_be_handed_to_trl_as_messages(models, tmp_path):
    (path := tmp_path / "a.csv").write_text("Subject;Team\nwhy;cat\nhow;\n" + "what;dog\n" * 5)
    settings = {"prompt_template": "About {Subject}", "answer_columns": "Team", "system_prompt": "be brief"}
    rows = recipes.encode(path, tiny.tokenizer(), tokenize=False, **settings)
    prompt = [tiny.turn("system", "be brief"), tiny.turn("user", "About why")]
    assert len(rows) == 6 and rows[0] == {"prompt": prompt, "completion": [tiny.turn("assistant", "cat")]}
    assert trainer_for("sft", models(), rows, tmp_path).train().training_loss > 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"recipe": "ppo"}, "ppo"),
        ({"eval_fraction": 0.5}, "eval_fraction"),
        ({"learning_rate": 1}, "learning_rate"),
        ({"max_lenght": 9}, "max_length"),
        ({"chat_template": "zephyr"}, "chat_template='tokenizer'"),
    ],
)
def test_refusals(options, named):
    with pytest.raises(Refusal, match=named):
        recipes.encode(tiny.rows("sft", 2), tiny.tokenizer(), **options)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "reward", "grpo", "clm"])
def test_the_result_is_an_ordinary_data_set(recipe, tmp_path):
    encoded = recipes.encode(tiny.rows(recipe, 6), tiny.tokenizer(), recipe=recipe)
    assert encoded.column_names == list(encoded[0])
    encoded.map(lambda _: {"mine": 1}).save_to_disk(tmp_path / "saved")
    assert list(load_from_disk(tmp_path / "saved")) == [row | {"mine": 1} for row in encoded]


def test_as_messages_a_chat_trains_its_answers_alone(models, tmp_path):
    chat = [
        tiny.turn(role, text)
        for role, text in zip(("user", "assistant") * 2, ("why", "cat", "how", "dog"), strict=True)
    ]
    rows = recipes.encode([{"messages": chat}], tiny.tokenizer(), tokenize=False)
    trainer = trainer_for("sft", models(), rows, tmp_path)
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    assert [trainer.processing_class.decode(row[row != -100]) for row in labels] == [
        "cat<|im_end|>\n",
        "dog<|im_end|>\n",
    ]


def test_as_messages_prompts_keep_their_columns():
    (row,) = recipes.encode(
        [{"question": "why", "answer": "cat", "level": 2}], tiny.tokenizer(), "grpo", tokenize=False
    )
    assert (row["prompt"], row["reference"], row["level"]) == ([tiny.turn("user", "why")], "cat", 2)
