"""Each field of a model's generation_config works as in transformers, or is said to be off, wherever it answers."""

import io
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import generate, grpo

from support import tiny
from support.templates import shipped

LONGEST = 12
QUESTIONS = ["why cat", "how dog bird", "cat cat dog why"]
ROWS = [{"messages": [tiny.turn("user", text), tiny.turn("assistant", "cat")]} for text in QUESTIONS]
OFF = [
    {"return_dict_in_generate": True, "output_scores": True},
    {"do_sample": True, "num_return_sequences": 3},
    {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "encoder_repetition_penalty": 3.0},
    {"num_beams": 3},
    {"do_sample": True, "min_p": 0.9, "typical_p": 0.1, "epsilon_cutoff": 0.02, "eta_cutoff": 0.02, "top_h": 0.2},
    {"max_time": 1e-9, "forced_eos_token_id": 2, "sequence_bias": [[[50], 100.0]], "guidance_scale": 3.0},
    {"penalty_alpha": 0.6, "prompt_lookup_num_tokens": 3, "cache_implementation": "static", "token_healing": True},
]
answers_seen = []


def recorded(parsed_completions, **_):
    """A scorer that keeps the text of each answer."""
    answers_seen.extend(turns[-1]["content"] for turns in parsed_completions)
    return [float(len(turns[-1]["content"])) for turns in parsed_completions]


def with_fields(model, folder, fields):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | fields))
    return folder


def stock_answers(folder):
    """Return the tokens that transformers generates for each question, with the folder's own generation_config."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answers = []
    for text in QUESTIONS:
        prompt = tokenizer.apply_chat_template([tiny.turn("user", text)], add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([prompt]), max_new_tokens=LONGEST, tokenizer=tokenizer)
        answers.append(output[0, len(prompt) :].tolist())
    return answers


@pytest.fixture
def ask(cli, train, tmp_path, monkeypatch):
    """Returns the greedy answers to QUESTIONS that a command gives, and what it printed."""
    rows, scorer = tiny.write_rows(tmp_path / "rows.jsonl", ROWS), f"{__name__}.recorded"
    monkeypatch.syspath_prepend(__file__.rpartition("/")[0])

    def run(path, model):
        answers_seen.clear()
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        asking = {"dataset_name": rows, "max_new_tokens": LONGEST}
        evaluating = asking | {"model_name_or_path": model, "eval_dataset_name": rows, "do_train": False}
        if path == "generate":
            printed = cli("generate", model, output_file=tmp_path / "out.jsonl", **asking)
            return [row["answer"] for row in tiny.read_rows(tmp_path / "out.jsonl")], printed
        if path == "samples":
            printed = train("sft", generate_during_eval=True, **evaluating)
            return [row["answer"] for row in tiny.read_rows(tmp_path / "run/samples.jsonl")], printed
        if path == "best of n":
            printed = cli("generate", model, reward_funcs=scorer, **asking)
        elif path == "evaluate":
            printed = cli("evaluate", model, metrics=scorer, output_dir=tmp_path / "run", **asking)
        else:
            printed = train("sft", metrics=scorer, **evaluating)
        return answers_seen[-len(QUESTIONS) :], printed

    return run


@pytest.fixture(params=["chatml", "glm4moe"])
def model(request, models):
    return models() if request.param == "chatml" else models(**shipped(request.param))


def texts(folder, answers, ends=()):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [tokenizer.decode(ids[:-1] if ids[-1] in ends else ids).strip() for ids in answers]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["generate", "best of n", "evaluate", "metrics", "samples"])
def test_each_end_token_ends_an_answer(path, model, ask, tmp_path):
    ends = [2, *(ids[3 + number] for number, ids in enumerate(stock_answers(model)))]
    folder = with_fields(model, tmp_path / "model", {"eos_token_id": ends})
    expected = stock_answers(folder)
    assert all(len(ids) < LONGEST for ids in expected)
    answers, printed = ask(path, folder)
    assert [answer.strip() for answer in answers] == texts(folder, expected, ends)
    assert "generation_config" not in printed


def test_chat_stops_at_each_end_token_and_does_not_print_it(models, cli, tmp_path, monkeypatch):
    free = stock_answers(models())[0]
    folder = with_fields(models(), tmp_path / "model", {"eos_token_id": [2, free[3]]})
    monkeypatch.setattr("sys.stdin", io.StringIO(QUESTIONS[0] + "\n"))
    printed = cli("chat", folder, max_new_tokens=LONGEST)
    shutil.rmtree(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO(QUESTIONS[0] + "\n"))
    assert printed == cli("chat", with_fields(models(), folder, {}), max_new_tokens=free.index(free[3]))


def test_an_adapters_own_end_tokens_count(trained, tmp_path):
    trained("sft", use_peft=True)
    (tmp_path / "run/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(340))}))
    [result] = generate.run(tmp_path / "run", prompt=["why"], max_new_tokens=LONGEST)
    assert result["answer"] == "" and "cut" not in result


def test_a_reward_gets_an_answer_without_its_end_token(models, settings, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(__file__.rpartition("/")[0])
    ends = [2, *(ids[3] for ids in stock_answers(models()))]
    folder = with_fields(models(), tmp_path / "model", {"eos_token_id": ends})
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    options = {"top_k": 1, "max_steps": 1, "per_device_train_batch_size": 6, "max_completion_length": LONGEST}
    options |= {"model_name_or_path": folder, "dataset_name": rows, "reward_funcs": f"{__name__}.recorded"}
    grpo.build(settings("grpo", **options)).train()
    assert {answer.strip() for answer in answers_seen[-6:]} == set(texts(folder, stock_answers(folder), ends))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["generate", "metrics"])
@pytest.mark.parametrize("field", ["stop_strings", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_stop_strings_and_banned_tokens_work_as_in_transformers(field, path, models, ask, tmp_path):
    free, tokenizer = stock_answers(models()), tiny.tokenizer()
    pairs = [ids[place : place + 2] for ids in free[:2] for place in range(1, 6)]
    values = {
        "stop_strings": [text for text in map(tokenizer.decode, pairs) if text.isascii()],
        "suppress_tokens": [ids[2] for ids in free],
        "begin_suppress_tokens": [ids[0] for ids in free],
        "bad_words_ids": pairs,
    }
    folder = with_fields(models(), tmp_path / "model", {field: values[field]})
    expected = stock_answers(folder)
    assert expected != free
    answers, printed = ask(path, folder)
    assert [answer.strip() for answer in answers] == texts(folder, expected, ends=[2])
    assert "generation_config" not in printed
    if (field, path) == ("stop_strings", "generate"):
        cut = ["cut" in row for row in tiny.read_rows(tmp_path / "out.jsonl")]
        assert cut == [len(ids) == LONGEST for ids in expected]


@pytest.mark.slow
@pytest.mark.parametrize("fields", OFF)
def test_any_other_field_is_named_once_and_changes_no_answer(fields, models, cli, tmp_path):
    folder = with_fields(models(), tmp_path / "model", fields)
    # The system prompt is long enough to be shared.
    options = {"prompt": QUESTIONS, "system_prompt": "cat " * 300, "max_new_tokens": 6}
    for more in ({}, {"num_samples": 2}):
        assert generate.run(folder, **options, **more) == generate.run(models(), **options, **more)
    printed = cli("generate", folder, num_samples=2, **options | {"prompt": QUESTIONS * 3})
    assert [printed.count(f" {name}=") for name in fields] == [1] * len(fields)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["grpo", "rloo", "distill"])
def test_training_samples_by_its_own_settings_and_saves_the_models(recipe, models, train, tmp_path):
    fields = OFF[0] | OFF[1] | OFF[2] | OFF[4] | {"stop_strings": ["e"]}
    folder = with_fields(models(), tmp_path / "model", fields)
    printed = train(recipe, model_name_or_path=folder, max_steps=2)
    assert [printed.count(f" {name}=") for name in fields] == [1] * len(fields)
    assert tiny.read_json(tmp_path / "run/generation_config.json").items() >= fields.items()
    train(recipe, max_steps=2, output_dir=tmp_path / "plain")
    tiny.assert_same_weights(tmp_path / "plain", tmp_path / "run")


def test_a_config_that_transformers_cannot_load_is_refused(models, cli, tmp_path):
    folder = with_fields(models(), tmp_path / "model", {"num_return_sequences": 3})
    printed = cli("generate", folder, prompt="why", status=2)
    assert "generation_config.json" in printed and "num_return_sequences" in printed
