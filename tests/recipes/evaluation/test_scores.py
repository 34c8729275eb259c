"""What scorers get, which rows are scored, and what a failing scorer costs."""

import signal

import pytest
from transformers import AutoTokenizer

from recipes import evaluate, generate
from recipes.data.encode import encode_chunk
from recipes.data.formats.answers import Answers
from recipes.data.questions import Question, split_at_last_answer
from recipes.data.types import Example
from recipes.inference.answer_reader import AnswerReader
from trainers import Refusal, RunFailure, generation

from support import templates, tiny
from support.processes import spawn
from support.scripted import script_answers
from support.stand_in_hub import WRITE_TOKEN
from support.tiny import turn

ASKED = [turn("user", "why")]
THOUGHT = turn("assistant", "7") | {"reasoning_content": "Try 7 or dog"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "x"}}}


def as_trained(made, message):
    """The prompt's tokens, and the answer's without its end."""
    format = Answers(made, len(made))
    (example,), _ = encode_chunk(format, [Example("row", {"prompt": ASKED, "completion": [message]})])
    prompt, answer = split_at_last_answer(format.sequences(example.records[0])[0])
    return Question("row", ASKED, prompt, "", {}), answer[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", templates.NAMES)
def test_an_answer_reads_as_it_was_trained_and_unfinished_reasoning_has_none(name):
    made = tiny.tokenizer(**templates.shipped(name))
    reader = AnswerReader(made)
    for message in (turn("assistant", "red cat"), THOUGHT):
        question, ids = as_trained(made, message)
        read = reader.read(question, ids, False).message()
        assert read | {"content": read["content"].strip()} == message
    unfinished = next(ids[:length] for length in range(len(ids)) if "7 or" in made.decode(ids[:length]))
    assert reader.read(question, unfinished, True).content == ""


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "deepseekv3"])
def test_tool_calls_are_read_apart(name):
    made = tiny.tokenizer(**templates.shipped(name))
    message = turn("assistant", "") | {"tool_calls": [CALL]}
    assert AnswerReader(made).read(*as_trained(made, message), False).message() == message


@pytest.fixture
def thinker(models, monkeypatch):
    """A model of that family that writes THOUGHT, as far as --max_new_tokens lets it."""

    def make(name):
        made = tiny.tokenizer(**templates.shipped(name))
        _, ids = as_trained(made, THOUGHT)
        folder = models(**templates.shipped(name))
        script_answers(monkeypatch, AutoTokenizer.from_pretrained(folder), lambda _: ids)
        return folder

    return make


def sees_them_apart(parsed_completions):
    return [one == [THOUGHT] for one in parsed_completions]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "deepseek_r1_distill", "gptoss"])
def test_scorers_and_rows_get_reasoning_and_answer_apart(name, thinker, tokens, tmp_path):
    model, rows = thinker(name), [{"question": "why", "answer": "7"}]
    metrics = ["exact_match", sees_them_apart]
    for longest, expected in ((99, 1), (12, 0)):
        [row] = evaluate.run(model, dataset_name=rows, metrics=metrics, max_new_tokens=longest, output_dir=tmp_path)[
            "rows"
        ]
        assert [row[getattr(metric, "__name__", metric)] for metric in metrics] == [expected] * 2
    options = {"num_samples": 2, "reward_funcs": "exact_match", "keep": "best"}
    [best] = generate.run(model, dataset_name=rows, **options)
    assert best["completion"] == [THOUGHT]


def test_a_reward_pays_nothing_for_reasoning_that_the_template_opened(models, train, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"question": word, "answer": "7"} for word in tiny.WORDS])
    (tmp_path / "mine.py").write_text(
        "def answered(parsed_completions):\n"
        "    return [bool(one['content']) + 2 * ('reasoning_content' in one) for [one] in parsed_completions]"
    )
    options = {"model_name_or_path": models(**templates.shipped("deepseek_r1_distill")), "dataset_name": rows}
    train("grpo", reward_funcs=f"{tmp_path}/mine.py:answered", max_steps=1, max_completion_length=3, **options)
    assert tiny.logged(tmp_path / "run", "reward") == [2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"chat_template": "none", "system_prompt": "Hi"}])
def test_rows_that_any_model_was_trained_on_are_left_out(options, train, models, tmp_path, capsys):
    rows = [{"question": f"why {number}", "answer": "cat"} for number in range(40)]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)
    values = {"dataset_name": path, "eval_fraction": 0.5}
    held = {}
    for seed in (1, 2):
        train("sft", seed=seed, output_dir=tmp_path / str(seed), max_steps=1, **values, **options)
        found = evaluate.run(tmp_path / str(seed), dataset_name=path, output_dir=tmp_path / "out")
        held[seed] = {row["row"] for row in found["rows"]}
        assert found["rows_left_out"] == 40 - len(held[seed]) > 10
    names = [models(), tmp_path / "1", tmp_path / "2"]
    found = evaluate.run(*names, dataset_name=path, output_dir=tmp_path / "out")
    assert sorted(row["row"] for row in found["rows"]) == sorted([*held[1] & held[2]] * 3)
    assert found["rows_trained_on"] == {str(tmp_path / str(seed)): 40 - len(held[seed]) for seed in (1, 2)}
    *_, last_notice = (line for line in capsys.readouterr().out.splitlines() if "--keep_train_rows" in line)
    assert str(found["rows_left_out"]) in last_notice
    if "streaming" not in options:
        assert {row["row"] for row in evaluate.run(*names[1:], output_dir=tmp_path / "out", **values)["rows"]} == held[
            1
        ] & held[2]
    assert (
        len(evaluate.run(*names, dataset_name=path, keep_train_rows=True, output_dir=tmp_path / "out")["rows"]) == 120
    )


@pytest.mark.slow
def test_a_row_is_known_by_all_that_it_asks_and_under_its_trainings_template(train, tmp_path):
    def left_out(trained, others, options, **changes):
        path = tiny.write_rows(tmp_path / "a.jsonl", trained)
        train("sft", dataset_name=path, max_steps=1, overwrite_output_dir=True, **options)
        found = evaluate.run(tmp_path / "run", dataset_name=others, output_dir=tmp_path / "out", **changes)
        return found["rows_left_out"], found["models"][str(tmp_path / "run")]["prompts"]

    documents = [{"system": word, "question": "why", "answer": "red"} for word in tiny.WORDS]
    assert left_out(documents[:4], documents[3:9], {}) == (1, 5)
    stems = [{"question": "why", "choices": [word, "no"], "answer": 0} for word in tiny.WORDS]
    assert left_out(stems[:4], stems[3:9], {}) == (1, 5)
    tickets = [{"a": word, "b": word, "answer": "red"} for word in tiny.WORDS]
    assert left_out(tickets[:4], tickets[3:9], {"prompt_template": "{a} {b}"}, prompt_template="{b}") == (1, 5)
    chat = [*ASKED, turn("assistant", "red"), turn("user", "how"), turn("assistant", "cat")]
    assert left_out([{"messages": chat}], [{"messages": chat[:2]}, {"messages": chat[2:]}], {}) == (1, 1)


@pytest.mark.slow
def test_fingerprints_follow_the_weights_and_stay_off_the_hub(train, hub, data, tmp_path):
    push = {"push_to_hub": True, "hub_token": WRITE_TOKEN, "hub_strategy": "all_checkpoints"}
    train("sft", use_peft=True, output_dir=tmp_path / "a", **push)
    train("dpo", model_name_or_path=tmp_path / "a", use_peft=True, merge_adapter=True)
    for folder in ("a/checkpoint-4", "run", "run/merged"):
        with pytest.raises(Refusal, match="--keep_train_rows"):
            evaluate.run(tmp_path / folder, dataset_name=data["sft"] / "train.jsonl", output_dir=tmp_path / "out")
    stored = (tmp_path / "a/train_rows.fingerprints").read_bytes()
    assert len(stored) == 22 * 8 and not any(stored[:8] in content for content in hub.repos["me/a"]["main"].values())


@pytest.mark.slow
def test_a_resumed_stream_remembers_the_rows_before_its_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr("recipes.data.encode.CHUNK_ROWS", 4)
    for name, lengths in {"whole": [5], "run": [3, 5]}.items():
        for steps in lengths:
            train("sft", streaming=True, max_steps=steps, output_dir=tmp_path / name)
    assert len({(tmp_path / name / "train_rows.fingerprints").read_bytes() for name in ("whole", "run")}) == 1


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config"),
    [("gpt2", {}), ("phi3", {"rope_parameters": LONG_ROPE, "max_position_embeddings": 2048}), ("lfm2", {})],
)
def test_the_batch_size_never_changes_a_greedy_answer(kind, config, models):
    options = {"prompt": ["why", "red cat runs", "~" * 485], "max_new_tokens": 40}
    alone, together = (
        generate.run(models(kind, **config), per_device_eval_batch_size=size, **options) for size in (1, 8)
    )
    assert alone == together


@pytest.mark.slow
def test_a_greedy_answer_is_computed_in_float32_whatever_the_training(train, tmp_path):
    train("sft", use_peft=True, bf16=True, max_steps=1)
    options = {"prompt": tiny.WORDS, "max_new_tokens": 30}
    assert generate.run(tmp_path / "run", **options) == generate.run(tmp_path / "run", dtype="float32", **options)


SCORERS = """
import asyncio, pathlib, signal, sys, time
LIMIT, calls = asyncio.Semaphore(1), []

def exits(question, trainer_state):
    return [sys.exit() if trainer_state.global_step else 0 for _ in question]

async def exits_in_a_coroutine(question, trainer_state):
    return exits(question, trainer_state)

def huge(question, trainer_state):
    return [10 ** 400 * trainer_state.global_step for _ in question]

def large(question):
    return [1e25 * number for number, _ in enumerate(question)]

async def limited(question):
    async def one(number):
        async with LIMIT:
            return await asyncio.sleep(0.001, number)
    return await asyncio.gather(*map(one, range(len(question))))

def hangs(question, trainer_state):
    while trainer_state.global_step:
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.6)
    return [0] * len(question)

def fails_once(question, trainer_state):
    mark = pathlib.Path(__file__).with_suffix(".failed")
    if trainer_state.global_step and not mark.exists():
        mark.touch()
        raise ConnectionError("gone")
    return [1] * len(question)
"""


@pytest.fixture
def scorer(tmp_path):
    (tmp_path / "mine.py").write_text(SCORERS)
    return lambda name: f"{tmp_path}/mine.py:{name}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("exits", "train.jsonl, line"),
        ("exits_in_a_coroutine", "sys.exit"),
        ("huge", "finite"),
        ("large", "--reward_weights"),
    ],
)
def test_a_reward_that_exits_or_overflows_fails_the_run(name, message, scorer, train):
    assert message in train("grpo", 1, reward_funcs=scorer(name), do_eval=False)


@pytest.mark.slow
def test_an_async_reward_keeps_its_semaphore(scorer, train, tmp_path):
    train("grpo", reward_funcs=scorer("limited"), max_steps=3)
    assert tiny.logged(tmp_path / "run", "reward") == [1.5] * 3


@pytest.mark.slow
def test_a_second_sigterm_ends_a_reward_that_hangs(scorer, settings):
    assert spawn("grpo", settings("grpo", reward_funcs=scorer("hangs")))[0] == [128 + signal.SIGTERM]


@pytest.mark.slow
def test_a_sigterm_that_a_launcher_repeats_still_saves(settings, tmp_path):
    spawn("sft", settings("sft"), fault=("step", 2, [signal.SIGTERM, signal.SIGTERM]))
    assert (tmp_path / "run/checkpoint-2/checkpoint.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [{}, {"eval_steps": 2}])
def test_a_metric_that_fails_at_the_end_costs_neither_the_model_nor_the_answers(schedule, scorer, train, tmp_path):
    options = {"metrics": scorer("fails_once"), "max_new_tokens": 2, "max_steps": 2, **schedule}
    assert "unscored_answers.jsonl" in train("sft", 1, **options)
    saved = tiny.weights(tmp_path / "run")
    assert len(tiny.read_rows(tmp_path / "run/unscored_answers.jsonl")) == 7
    train("sft", **options)
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_fails_once"] == 1
    assert all(weight.equal(saved[name]) for name, weight in tiny.weights(tmp_path / "run").items())
    assert not (tmp_path / "run/unscored_answers.jsonl").exists()


def test_evaluate_keeps_its_answers_when_a_metric_fails(models, data, tmp_path, monkeypatch):
    def length(completions):
        if len(completions) > 1 and not failed:
            failed.append(True)
            raise ConnectionError("gone")
        return [len(one[0]["content"]) for one in completions]

    failed, options = [], {"dataset_name": data["sft"], "metrics": length, "max_new_tokens": 4}
    with pytest.raises(RunFailure, match="ConnectionError"):
        evaluate.run(models(), output_dir=tmp_path / "out", **options)
    expected = evaluate.run(models(), output_dir=tmp_path / "other", **options)
    monkeypatch.delattr(generation, "_generate_batch")
    assert evaluate.run(models(), output_dir=tmp_path / "out", **options) == expected
