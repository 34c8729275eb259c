"""Sampled answers are scored and kept as rows that train, and a stopped command goes on."""

import json
import os

import pytest
from transformers import AutoTokenizer

from recipes import generate
from recipes.storage.journal import Journal

from support import tiny
from support.scripted import script_answers

SCORER = """
def cats(completions, worth, **_):
    return [points * one[0]["content"].count("cat") for one, points in zip(completions, worth)]
"""


@pytest.fixture
def sample(train, cli, tmp_path):
    """A model that answers with cat or dog."""
    rows = [{"question": word, "answer": answer} for word in tiny.WORDS for answer in ("cat", "dog")]
    options = {"max_steps": 40, "learning_rate": 1e-2, "save_strategy": "no", "per_device_train_batch_size": 12}
    train("sft", dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), **options)
    (tmp_path / "mine.py").write_text(SCORER)
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [row | {"worth": 2} for row in rows[::2]])
    values = {
        "dataset_name": prompts,
        "num_samples": 3,
        "max_new_tokens": 5,
        "reward_funcs": f"{tmp_path}/mine.py:cats",
    }
    return lambda name, **more: cli("generate", tmp_path / "run", output_file=tmp_path / name, **values | more)


@pytest.mark.slow
def test_the_best_and_the_pairs_are_those_of_all_samples_and_train(sample, tokens, tmp_path):
    sample("all.jsonl")
    groups = {}
    for row in tiny.read_rows(tmp_path / "all.jsonl"):
        assert row["score"] == 2 * row["answer"].count("cat")
        groups.setdefault(row["row"], []).append(row)
    best = {name: max((one["score"] for one in group if not one["cut"]), default=0) for name, group in groups.items()}
    assert len(groups) == 18 and all(len(group) == 3 for group in groups.values())
    sample("best.jsonl", keep="best", min_score=1)
    kept = tiny.read_rows(tmp_path / "best.jsonl")
    assert {row["row"]: row["score"] for row in kept} == {name: score for name, score in best.items() if score}
    trained = [tiny.trained_texts(record, tiny.tokenizer()) for record in tokens(tmp_path / "best.jsonl")]
    assert trained == [[row["completion"][0]["content"] + "<|im_end|>"] for row in kept]
    printed = sample("pairs.jsonl", keep="pairs", reward_funcs="exact_match")
    pairs = tiny.read_rows(tmp_path / "pairs.jsonl")
    assert pairs and all(row["chosen"][0]["content"] == "cat" != row["rejected"][0]["content"] for row in pairs)
    assert len(tokens(tmp_path / "pairs.jsonl", "dpo")) == len(pairs) and f"\n  {len(pairs)} prompts" in printed


def test_a_stopped_job_samples_only_the_rest_and_never_writes_over_an_edit(sample, tmp_path, monkeypatch):
    sample("whole.jsonl")
    add, saved = Journal.add, []

    def stopped_at_the_third_batch(self, entries):
        if len(saved) == 2:
            raise SystemExit(143)
        saved.append(len(entries))
        add(self, entries)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stopped_at_the_third_batch)
        sample("out.jsonl", status=143)
    assert saved == [8, 8] and "16 answers" in sample("out.jsonl")
    whole = (tmp_path / "whole.jsonl").read_text()
    assert whole == (tmp_path / "out.jsonl").read_text()
    assert str(tmp_path / "kept-1") in sample("out.jsonl", seed=1)
    assert (tmp_path / "kept-1/out.jsonl").read_text() == whole
    (tmp_path / "out.jsonl").write_text(whole + "mine\n")
    sample("out.jsonl")
    assert (tmp_path / "kept-2/out.jsonl").read_text() == whole + "mine\n"


def test_a_plain_answer_doesnt_replace_sampled_ones(cli, models, tmp_path):
    options = {"prompt": "why", "max_new_tokens": 2, "output_file": tmp_path / "out.jsonl"}
    cli("generate", models(), num_samples=3, **options)
    sampled = (tmp_path / "out.jsonl").read_text()
    cli("generate", models(), **options)
    assert (tmp_path / "kept-1/out.jsonl").read_text() == sampled and len(tiny.read_rows(tmp_path / "out.jsonl")) == 1
    for prompt in ("why", "how"):
        cli("generate", models(), **options | {"prompt": prompt})
    assert sorted(path.name for path in tmp_path.glob("kept-*")) == ["kept-1", "kept-2"]


def test_an_output_that_cant_be_written_is_refused(cli, models, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "gone/out.jsonl")
    (tmp_path / "file").touch()
    for path in (tmp_path / "link.jsonl", tmp_path / "file/out.jsonl", "/proc/out.jsonl"):
        printed = cli("generate", models(), prompt="why", num_samples=2, output_file=path, status=2)
        assert os.path.realpath(path) in printed


def test_the_models_own_top_k_does_not_narrow_the_samples(cli, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    values = {"prompt": "why", "num_samples": 4, "max_new_tokens": 4}
    free = cli("generate", model, **values)
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "top_p": 0.1}))
    assert cli("generate", model, **values).startswith(free) and len(set(free.splitlines())) >= 4


def test_an_answer_too_long_for_the_reward_model_has_no_score(trained, cli, models, tmp_path):
    trained("reward", model_name_or_path=models(max_position_embeddings=64), max_length=64)
    values = {"num_samples": 24, "max_new_tokens": 80, "reward_funcs": [tmp_path / "run", "json_valid"]}
    printed = cli("generate", models(), prompt="why", output_file=tmp_path / "all.jsonl", **values)
    rows = tiny.read_rows(tmp_path / "all.jsonl")
    unread = [row for row in rows if "run" not in row["scores"]]
    assert 0 < len(unread) < 24 and unread == [row for row in rows if row["score"] is None]
    assert f"{len(unread)} of 24" in printed


def test_a_finished_job_is_sampled_again_only_if_it_or_its_file_has_changed(serve, tmp_path):
    server, path = serve(lambda _: "cat"), tmp_path / "out.jsonl"

    def requests(**changes):
        server.bodies.clear()
        rows = generate.run("big", base_url=server.url, prompt="why", num_samples=2, output_file=path, **changes)
        assert rows == tiny.read_rows(path)
        return len(server.bodies)

    assert [requests(), requests()] == [2, 0]
    path.write_text(path.read_text().replace("cat", "dog"))
    assert [requests(), requests(choices=["cat", "dog"]), requests(choices=["cat", "dog"])] == [2, 2, 0]


def test_scorers_get_a_written_answer_to_a_row_with_choices(models, train, tmp_path, monkeypatch):
    script_answers(monkeypatch, AutoTokenizer.from_pretrained(models()), lambda _: "bird")
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "why", "choices": ["cat", "dog"], "answer": 0}])
    (tmp_path / "mine.py").write_text("def birds(completions):\n    return ['bird' in str(one) for one in completions]")
    scorer = f"{tmp_path}/mine.py:birds"
    assert generate.run(models(), dataset_name=rows, reward_funcs=scorer)[0]["score"] == 1
    train("sft", eval_dataset_name=rows, metrics=scorer, max_steps=1)
    assert tiny.logged(tmp_path / "run", "eval_birds")[-1] == 1
