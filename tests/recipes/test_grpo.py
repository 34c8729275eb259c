import re
import shutil
import signal
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from recipes import grpo
from recipes.run import run
from trainers import Refusal

from support import tiny
from support.processes import spawn
from support.stock import load, sampling_trainer, trained_weights

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "save_strategy": "no", "do_eval": False}


def by_ids(completion_ids, prompts, **_):
    """For about half the prompts, all answers tie."""
    return [sum(ids) % 7 * (len(prompt[0]["content"]) % 2) for ids, prompt in zip(completion_ids, prompts, strict=True)]


def scorer_file(tmp_path, body, name="reward"):
    (path := tmp_path / "rewards.py").write_text(f"def {name}(completions, **columns):\n    return {body}\n")
    return f"{path}:{name}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "config"),
    [
        (True, {}),
        (False, {"temperature": 0.7, "beta": 0.5}),
        (True, {"temperature": 1.4, "beta": 0.5, "gradient_accumulation_steps": 3, "loss_type": "grpo"}),
        (False, {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 4}),
        (False, {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 3}),
        *((False, {"loss_type": loss, "gradient_accumulation_steps": 2}) for loss in grpo.RECIPE.losses[1:]),
        (False, {"entropy_coef": 0.1, "gradient_accumulation_steps": 2}),
        (False, {"top_entropy_quantile": 0.5, "gradient_accumulation_steps": 2}),
        (False, {"scale_rewards": "batch", "importance_sampling_level": "sequence", "num_iterations": 2}),
        (False, {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}),
        (False, {"beta": 0.5, "cast_lm_head_to_fp32": True, "pad_to_multiple_of": 16, "top_k": 20}),
    ],
)
def test_it_takes_the_stock_trainers_steps(lora, config, settings):
    config = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6} | config
    values = settings("grpo", **SGD | config, use_peft=lora, reward_funcs=by_ids, compact="on")
    ours, stock = grpo.build(values), sampling_trainer("grpo", values, lora, config, reward_funcs=by_ids)
    torch.testing.assert_close(*trained_weights(ours, stock), rtol=0, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma3_text", "lfm2"])
def test_other_architectures_take_them_too(kind, settings, models):
    config = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 9, "beta": 0.1}
    values = settings("grpo", **SGD | config, model_name_or_path=models(kind), reward_funcs=by_ids)
    ours, stock = grpo.build(values), sampling_trainer("grpo", values, False, config, reward_funcs=by_ids)
    assert (ours.compact is None) == (kind == "lfm2") != bool(ours.compact and ours.compact.shares_keys)
    torch.testing.assert_close(*trained_weights(ours, stock), rtol=0, atol=5e-6)


@pytest.mark.parametrize("lora", [True, False])
def test_each_prompt_runs_once_in_each_pass(lora, settings):
    options = {"num_generations": 4, "gradient_accumulation_steps": 3, "max_completion_length": 1, "beta": 0.1}
    trainer = grpo.build(settings("grpo", **SGD | options | {"max_steps": 1}, use_peft=lora, shuffle_dataset=False))
    shapes = []
    for model in filter(None, (trainer.model, trainer.ref_model)):
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    trainer.train()
    lengths = [len(ids) for ids in trainer.train_dataset[:3]["prompt_ids"]]
    assert shapes[0] == (3, max(lengths))  # the prefill
    for one_pass in (shapes[1:4], shapes[4:]):  # the reference's, and training's
        assert all(rows == 1 and 0 < size - length <= 4 for (rows, size), length in zip(one_pass, lengths, strict=True))


def test_answers_without_advantage_are_not_run_and_the_run_says_why(settings, capsys):
    trainer = grpo.build(settings("grpo", max_steps=11, reward_funcs=lambda completions: [0.5] * len(completions)))
    trained = []
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: trained.append(ids[0].numel()) if torch.is_grad_enabled() else None
    )
    trainer.train()
    after_ten_batches, at_the_end = (line for line in capsys.readouterr().err.splitlines() if "--reward_funcs" in line)
    assert trained == [2] * 11 and re.search(r" 10 .* 0\.5\b", after_ten_batches) and " 0.5" in at_the_end
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert all(entry["groups_without_advantage"] == 1 and "entropy" not in entry for entry in logs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "options", "status", "message"),
    [
        ("[None] * len(completions)", {"do_eval": False}, 1, r" 4 .*\(reward\)"),
        ("[None] * len(completions)", {"do_eval": False, "max_steps": 30}, 1, r" 10 .*\(reward\)"),
        ("[None] * len(completions)", {}, 1, r"\beval\b.*\(reward\)"),
        (
            "[1.0 if len(completions) == 1 else float('inf')] * len(completions)",
            {},
            1,
            r"(?m)^(?=.*\binf\b).*test\.jsonl, line",
        ),
        ("[1e39] * len(completions)", {}, 1, r"1e\+16.*--reward_weights"),
        ("[float('nan')] * len(completions)", {"dry_run": True}, 2, r"(?mi)^(?=.*\bnan\b).*train\.jsonl, line 1\b"),
        ("[len(str(one)) for one in completions]", {"top_k": 1}, 0, "--temperature"),
        (
            "[len(str(one)) for one in completions]",
            {"mask_truncated_completions": True, "max_steps": 1},
            0,
            "--mask_truncated_completions",
        ),
    ],
)
def test_rewards_that_teach_nothing_are_never_silent(body, options, status, message, train, tmp_path):
    assert re.search(message, train("grpo", status, reward_funcs=scorer_file(tmp_path, body), **options))


@pytest.mark.slow
def test_rewards_get_the_rows_columns_and_the_log_is_true(settings, models, tmp_path, capsys):
    rows = [row | {"level": number} for number, row in enumerate(tiny.rows("sft", 11))]
    calls = []

    def level(prompts, completions, completion_ids, reference, level, trainer_state, log_metric, **_):
        for prompt, answer, ids, right, number in zip(
            prompts, completions, completion_ids, reference, level, strict=True
        ):
            assert prompt == [tiny.turn("user", rows[number]["question"])] and right == rows[number]["answer"]
            calls.append((trainer_state.global_step, number, ids, tiny.letters([answer])[0]))
        log_metric("mine", 3.0)
        return [number if number % 2 else None for number in level]

    options = {"reward_funcs": [level, tiny.letters], "reward_weights": [0.5, 2], "max_completion_length": 40}
    data = {"dataset_name": rows[:4], "eval_dataset_name": rows[4:], "eval_on_start": False}
    metrics = run(grpo.RECIPE, settings("grpo", **options, **data, max_steps=1, num_generations_eval=2))

    def mean(step):
        found = [0.5 * number * (number % 2) + 2 * letters for at, number, _, letters in calls[1:] if at == step]
        return sum(found) / len(found), len(found)

    assert (metrics["eval_reward"], 14) == pytest.approx(mean(1)) and metrics["eval_rewards/level/mean"] == 7
    assert (*tiny.logged(tmp_path / "run", "reward"), 4) == pytest.approx(mean(0))
    ends = AutoTokenizer.from_pretrained(models()).convert_tokens_to_ids(["</s>", "<|im_end|>"])
    cut = [ids[-1] not in ends for step, _, ids, _ in calls if step == 1]
    assert 0 < metrics["eval_completions/clipped_ratio"] == pytest.approx(sum(cut) / 14) and not all(cut)
    assert (
        tiny.logged(tmp_path / "run", "mine") == [3]
        and len(re.findall(r"\n  reward [\d.]+: ", capsys.readouterr().out)) == 2
    )


@pytest.mark.slow
def test_a_reward_model_scores_as_it_does_alone_and_needs_a_trained_head(train, trained, settings, models, tmp_path):
    judge = trained("reward", "judge")
    seen = []

    def spy(prompts, completions):
        seen.extend(prompt + answer for prompt, answer in zip(prompts, completions, strict=True))
        return [0] * len(prompts)

    options = {
        "max_steps": 1,
        "do_eval": False,
        "generation_kwargs": {"suppress_tokens": [0, 1, 340, *range(100, 230)]},
    }
    run(grpo.RECIPE, settings("grpo", reward_funcs=[str(judge), spy], **options))
    model, made = load("reward", judge), AutoTokenizer.from_pretrained(judge)
    texts = [made.apply_chat_template(chat, tokenize=False) for chat in seen[1:]]
    scores = [model(torch.tensor([made.encode(text)])).logits.item() for text in texts]
    assert tiny.logged(tmp_path / "run", "reward") == pytest.approx([sum(scores) / 4], abs=1e-4)

    options["output_dir"] = tmp_path / "other"
    printed = train("grpo", 2, reward_funcs=models(), **options)
    assert str(models()) in printed and "recipes reward" in printed
    printed = train("grpo", 2, reward_funcs=judge, output_dir=judge, overwrite_output_dir=True)
    assert str(judge) in printed and "--output_dir" in printed
    train("grpo", reward_funcs=judge, **options)
    weights = load_file(judge / "model.safetensors")
    save_file(weights | {"score.weight": -weights["score.weight"]}, judge / "model.safetensors", {"format": "pt"})
    assert "reward functions:" in train("grpo", 2, reward_funcs=judge, **options | {"max_steps": 2})
    del weights["score.weight"]
    save_file(weights, judge / "model.safetensors", {"format": "pt"})
    assert "score.weight" in train("grpo", 2, reward_funcs=judge, output_dir=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_trls_own_rewards_go_by_name(train, tmp_path):
    names = ["think_format_reward", "get_soft_overlong_punishment", "trl.rewards.get_repetition_penalty_reward"]
    train("grpo", reward_funcs=names, max_steps=1, max_completion_length=5, generation_kwargs={"min_new_tokens": 5})
    results = tiny.read_json(tmp_path, "run/eval_results.json")
    assert results["eval_rewards/soft_overlong_punishment_reward/mean"] == -1
    assert results["eval_rewards/think_format_reward/mean"] == 0


@pytest.mark.slow
def test_a_changed_reward_or_row_is_a_changed_run_and_a_moved_one_is_not(train, settings, data, tmp_path):
    reward = scorer_file(tmp_path, "[len(str(one)) for one in completions]")
    train("grpo", reward_funcs=reward, max_steps=1)
    shutil.copytree(data["grpo"], moved := tmp_path / "moved")
    shutil.copy(tmp_path / "rewards.py", moved)
    same = {"reward_funcs": f"{moved}/rewards.py:reward", "dataset_name": moved}
    assert "Resuming" in train("grpo", max_steps=2, **same)
    assert re.search(r"--min_p\b.*0\.1", train("grpo", 2, max_steps=3, min_p=0.1, **same))
    scorer_file(tmp_path, "[-len(str(one)) for one in completions]")
    assert re.search(r"reward functions:.* reward \(", train("grpo", 2, reward_funcs=reward, max_steps=3))
    tiny.write_rows(moved / "train.jsonl", [row | {"answer": "other"} for row in tiny.rows("grpo", 22)])
    assert "train data" in train("grpo", 2, max_steps=3, **same)

    values = settings("grpo", output_dir=tmp_path / "python", max_steps=1)
    run(grpo.RECIPE, values, reward_funcs=partial(tiny.letters, scale=1))
    run(grpo.RECIPE, values, reward_funcs=partial(tiny.letters, scale=1), max_steps=2)
    with pytest.raises(Refusal, match="reward functions"):
        run(grpo.RECIPE, values, reward_funcs=partial(tiny.letters, scale=2), max_steps=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "options"),
    [
        (1, {"steps_per_generation": 3, "num_iterations": 3, "gradient_accumulation_steps": 2, "beta": 0.1}),
        (1, {"steps_per_generation": 2, "num_iterations": 2, "streaming": True}),
        (1, {"num_iterations": 2, "use_adaptive_entropy": True, "entropy_target": 9}),
        (2, {"steps_per_generation": 4, "use_peft": True, "lora_dropout": 0.1}),
        (2, {"steps_per_generation": 4, "streaming": True}),
    ],
)
def test_it_resumes_exactly_inside_a_generation_batch_of_a_later_epoch(processes, options, settings, tmp_path):
    values = settings("grpo", max_steps=19, save_steps=1, max_train_samples=8, do_eval=False, **options)
    values["per_device_train_batch_size"] = 4 // processes
    assert spawn("grpo", values | {"output_dir": tmp_path / "whole"}, processes)[0] == [0] * processes
    for number in (signal.SIGKILL, signal.SIGTERM):
        statuses, printed = spawn("grpo", values, processes, fault=("step", 8, [number]))
        newest = max(tmp_path.glob("run/checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))
        assert abs(statuses[-1]) % 128 == number and torch.load(newest / "rollouts_0.pt")["micro_batches"], printed
    statuses, printed = spawn("grpo", values, processes)
    assert statuses == [0] * processes and "Resuming" in printed, printed
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_an_epoch_has_the_steps_that_were_planned_and_a_new_order(settings, tmp_path, capsys):
    asked = []

    def spy(question):
        asked.append(question[::2])
        return list(range(len(question)))

    options = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "max_steps": None}
    run(grpo.RECIPE, settings("grpo", reward_funcs=spy, do_eval=False, **options))
    printed = "".join(capsys.readouterr())
    assert re.search(r"\b10 steps\b.*\b8\b", printed) and re.search(r"\b4 prompts", printed)
    assert tiny.read_json(tmp_path, "run/trainer_state.json")["global_step"] == 10
    first, second = ([one for batch in epoch for one in batch] for epoch in (asked[1:4], asked[4:]))
    assert len(set(first)) == len(set(second)) == 18 and first != second


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
def test_the_reference_is_the_adapter_that_it_starts_from(lora, train, trained, models, tmp_path):
    base = {"model_name_or_path": models(template=None, markers=()), "chat_template": "chatml"}
    trained("sft", "sft", use_peft=True, learning_rate=1e-2, **base)
    train("grpo", model_name_or_path=tmp_path / "sft", use_peft=lora, beta=0.1, learning_rate=1e-2, max_steps=2)
    first, second = tiny.logged(tmp_path / "run", "kl")
    assert abs(first) < 1e-6 < 1e-4 < second and not list(tmp_path.glob("run/**/ref"))


def test_prompts_are_those_of_other_recipes_and_the_long_ones_are_counted(tokens, train):
    rows = [
        {"messages": [tiny.turn("system", "be a cat"), *row["prompt"], *row["chosen"]]} for row in tiny.rows("dpo", 4)
    ]
    prompts = [record["prompt_ids"] for record in tokens(rows, "grpo")]
    assert prompts == [record["prompt_ids"] for record in tokens([row | {"label": True} for row in rows], "kto")]
    for lengths in ({"max_completion_length": 120}, {"max_completion_length": None, "max_length": None}):
        printed = train("grpo", 2, **lengths)
        assert "--max_completion_length" in printed and "test.jsonl, line 1" in printed  # All rows are dropped.
    assert "--max_completion_length 128" in train("grpo", 2, max_completion_length=128)


@pytest.mark.slow
def test_it_learns_and_keeps_the_best_reward(train, tmp_path):
    options = {"num_generations": 8, "per_device_train_batch_size": 16, "learning_rate": 2e-2, "max_steps": 12}
    printed = train(
        "grpo", **options, load_best_model_at_end=True, eval_steps=4, metrics="json_valid", max_new_tokens=2
    )
    before, *later = tiny.logged(tmp_path / "run", "eval_reward")
    assert "highest" in printed and max(later) > 1.5 * before
    assert f"| eval_reward | {before:.4f} | {max(later):.4f} |" in (tmp_path / "run/README.md").read_text()


def test_logged_completions_replace_no_file_of_the_users(train, tmp_path):
    (table := tmp_path / "run/completions/completions_00001.parquet").parent.mkdir(parents=True)
    table.write_text("mine")
    train("grpo", log_completions=True, max_steps=2)
    assert (
        table.read_bytes().startswith(b"PAR1")
        and (tmp_path / "run/kept-1/completions" / table.name).read_text() == "mine"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_funcs": None}, "--reward_funcs"),
        ({"reward_weights": [1, 2]}, "--reward_weights"),
        ({"num_generations": 3}, "num_generations"),
        ({"per_device_train_batch_size": 64}, r"\b32\b.*\b22\b"),
        ({"vllm_mode": "server"}, "--vllm_mode.*--use_vllm"),
        ({"vllm_importance_sampling_mode": "token_mask"}, "--vllm_importance_sampling_mode.*--use_vllm"),
        ({"metric_for_best_model": "loss"}, "--metric_for_best_model loss"),
        ({"train_sampling_strategy": "group_by_prompt"}, "--train_sampling_strategy"),
        ({"use_transformers_continuous_batching": True, "bf16": True}, "precision"),
    ],
)
def test_refusals(options, message, train):
    assert re.search(message, train("grpo", 2, **options))


@pytest.mark.slow
def test_a_reward_that_fails_on_one_process_stops_both_with_its_row(settings, tmp_path):
    body = "[1 / (len(completions) == 1 or __import__('os').environ['RANK'] == '0')] * len(completions)"
    statuses, printed = spawn("grpo", settings("grpo", reward_funcs=scorer_file(tmp_path, body)), 2)
    assert statuses == [1, 1] and "ZeroDivisionError" in printed and "Traceback" not in printed


def test_prompts_without_answers_train_and_are_evaluated_by_a_scorer(train, cli, models, tmp_path):
    path = tiny.write_rows(tmp_path / "asked.jsonl", [{"prompt": row["prompt"]} for row in tiny.rows("dpo", 6)])
    train("grpo", dataset_name=path, eval_dataset_name=path, top_k=1, max_steps=1)
    options = {"metrics": "support.tiny.letters", "max_new_tokens": 6, "output_dir": tmp_path / "measured"}
    printed = cli("evaluate", models(), tmp_path / "run", dataset_name=path, keep_train_rows=True, **options)
    rows = tiny.read_rows(tmp_path / "measured/evaluation_rows.jsonl")
    assert "perplexity" not in printed and len(rows) == 12
    assert sum(row["letters"] for row in rows[:6]) / 6 == pytest.approx(tiny.logged(tmp_path / "run", "eval_reward")[0])
    printed = train("grpo", 2, dataset_name=path, reward_funcs="exact_match")
    assert "exact_match" in printed and "--answer_columns" in printed


def test_exact_match_does_not_apply_to_a_row_without_an_answer(settings, tmp_path):
    rows = [{"question": "why", "answer": "never"}, {"question": "how"}]
    values = settings("grpo", dataset_name=rows, max_steps=1, per_device_train_batch_size=2, shuffle_dataset=False)
    run(grpo.RECIPE, values, max_steps=2, reward_funcs=["exact_match", tiny.letters])
    assert tiny.logged(tmp_path / "run", "rewards/exact_match/mean") == [0]


@pytest.mark.slow
def test_an_answer_too_long_for_the_reward_model_gets_no_reward_at_all(trained, settings, models, capsys):
    short = models(max_position_embeddings=64)
    judge = trained("reward", "judge", model_name_or_path=short, max_length=64)

    def is_long(completion_ids, **_):
        return [1000.0 * (len(ids) > 70) for ids in completion_ids]

    ends_at_times = {
        "sequence_bias": [[[AutoTokenizer.from_pretrained(short).convert_tokens_to_ids("<|im_end|>")], 1.5]]
    }
    values = settings("grpo", max_steps=1, max_completion_length=80, generation_kwargs=ends_at_times)
    metrics = run(grpo.RECIPE, values, reward_funcs=[str(judge), is_long], max_length=256, num_generations_eval=2)
    assert metrics["eval_completions/clipped_ratio"] > 0
    assert metrics["eval_reward"] == pytest.approx(metrics["eval_rewards/judge/mean"])
    assert re.search(r"(?m)^note:(?=.* 64\b).*\bjudge\b", "".join(capsys.readouterr()))


def test_an_answer_that_is_labelled_bad_is_no_reference(tokens, train, tmp_path):
    rows = [{"prompt": "why", "completion": text, "label": label} for text, label in (("cat", True), ("dog", False))]
    path = tiny.write_rows(tmp_path / "judged.jsonl", rows * 2)
    printed = train("grpo", dataset_name=path, dry_run=True, do_eval=False)
    assert "reference: cat" in printed and "reference: dog" not in printed
    assert "--columns" in printed  # The report's note about the bad answers says how to read the label as a class.


@pytest.mark.parametrize(
    ("row", "advice", "remedy"),
    [
        ({"text": "why"}, "--columns question=COLUMN", {"columns": {"question": "text"}}),
        ({"question": "why", "answer": ["a", "b"]}, "--columns completion=", {"columns": {"completion": ""}}),
    ],
)
def test_the_advice_for_rows_that_are_refused_works(row, advice, remedy, train, tmp_path):
    per_token = scorer_file(tmp_path, "[1 / len(ids) for ids in columns['completion_ids']]")
    values = {"dataset_name": tiny.write_rows(tmp_path / "a.jsonl", [row] * 4), "reward_funcs": per_token}
    assert advice in train("grpo", 2, dry_run=True, **values)
    train("grpo", dry_run=True, dump_tokens=tmp_path / "dump.jsonl", **values | remedy)
    assert len(tiny.read_rows(tmp_path / "dump.jsonl")) == 4


@pytest.mark.slow
def test_logged_completions_are_the_steps_own_after_an_evaluation_too(train, tmp_path):
    train("grpo", log_completions=True, max_steps=2, eval_steps=1, output_dir=tmp_path / "evaluated")
    train("grpo", log_completions=True, max_steps=2, do_eval=False)
    first, second = (pq.read_table(tmp_path / name / "completions") for name in ("evaluated", "run"))
    assert len(first) == 8 and first.to_pylist() == second.to_pylist()


@pytest.mark.slow
def test_a_changed_module_that_the_reward_imports_is_a_changed_run(train, tmp_path):
    (tmp_path / "outer.py").write_text(
        "def reward(**row):\n    from helpers.inner import letters\n    return letters(**row)"
    )
    (tmp_path / "helpers").mkdir()
    (helper := tmp_path / "helpers/inner.py").write_text("from support.tiny import letters\n")
    options = {"reward_funcs": f"{tmp_path}/outer.py:reward"}
    train("grpo", max_steps=1, **options)
    assert "Resuming" in train("grpo", max_steps=2, **options)
    helper.write_text(helper.read_text() + "BONUS = 1\n")
    assert "modules that they import:" in train("grpo", 2, max_steps=3, **options)


def test_other_tools_settings_work_or_are_refused_by_name(settings, train, trained, tmp_path):
    trained("reward", "judge")
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"task": word} for word in tiny.WORDS])
    (config := tmp_path / "a.yaml").write_text("scale_rewards: false\ndataset_prompt_column: task\n")
    trainer = grpo.build(
        settings("grpo", config=config, dataset_name=rows, reward_model_name_or_path=tmp_path / "judge")
    )
    assert trainer.scale_rewards == "none" and trainer.reward_func_names == ["judge", "letters"]
    assert trainer.train_dataset[0]["prompt"] == [tiny.turn("user", "red")]
    assert "--max_completion_length" in train("grpo", 2, generation_kwargs={"stop_strings": ["e"]})


def test_control_characters_stay_text_in_logged_completions_and_on_the_card(train, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"question": f"{word} \x1b[2J"} for word in tiny.WORDS])
    printed = train("grpo", dataset_name=rows, log_completions=True, max_steps=1, prompt_template="\x1b[2J{question}")
    assert "\x1b" not in printed + (tmp_path / "run/README.md").read_text() and "Completion" in printed
