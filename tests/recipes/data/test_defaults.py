"""Under default settings a subset stands for its file, a row is whole, and a reference is one that can be met."""

import json
import re
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import trainers
from recipes import sft
from recipes.data.splits import cached, streamed

from support import tiny
from support.tiny import turn

MADE = tiny.tokenizer()
LABELS = ("cat", "dog", "bird", "tree")


@pytest.fixture
def by_label(tmp_path):
    rows = [{"question": f"why {label} {number}", "answer": label} for label in LABELS for number in range(100)]
    return tiny.write_rows(tmp_path / "sorted.jsonl", rows)


def labels(records):
    return Counter(tiny.trained_texts(record, MADE)[0].removesuffix("<|im_end|>") for record in records)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_subset_of_a_sorted_file_is_a_seeded_sample_of_all(streaming, by_label, tokens):
    options = {"max_train_samples": 80, "streaming": streaming, "max_steps": None}
    sample = tokens(by_label, **options)
    assert len(sample) == 80 and all(10 <= labels(sample)[label] <= 30 for label in LABELS)
    assert sample == tokens(by_label, **options) != tokens(by_label, seed=1, **options)
    assert labels(tokens(by_label, sample_rows="first", **options)) == {"cat": 80}


def test_a_mixture_takes_its_share_from_all_of_a_sorted_file(by_label, tokens, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"question": "how", "answer": "red"}] * 80)
    found = labels(tokens(None, datasets=[{"path": path, "fraction": 0.5} for path in (by_label, other)]))
    assert found.total() == 160 and all(10 <= found[label] <= 30 for label in LABELS)


def test_every_seed_and_evaluate_score_the_same_sample(by_label, settings, cli, models, tmp_path):
    options = {"eval_dataset_name": by_label, "max_eval_samples": 40}
    one, other = (list(sft.build(settings("sft", seed=seed, **options)).eval_dataset) for seed in (1, 2))
    assert one == other and len(labels(one)) == 4
    cli("evaluate", models(), dataset_name=by_label, max_eval_samples=40, output_dir=tmp_path)
    lines = [int(row["row"].rpartition(" ")[2]) for row in tiny.read_rows(tmp_path / "evaluation_rows.jsonl")]
    assert Counter(LABELS[(line - 1) // 100] for line in lines) == labels(one)


def test_a_stream_of_a_sorted_file_is_mixed_beyond_its_buffer(by_label, settings, monkeypatch):
    monkeypatch.setattr(streamed, "_ROWS_PER_SUBSET", 50)
    stream = sft.build(settings("sft", dataset_name=by_label, streaming=True, shuffle_buffer_size=60)).train_dataset
    records = list(islice(stream, 400))
    assert len(labels(records[:40])) == 4 and len({str(record) for record in records}) == 400


@pytest.mark.parametrize("options", [{"max_train_samples": 8}, {"shuffle_buffer_size": 8}])
def test_the_report_says_where_only_a_streams_start_is_read(options, by_label, hub, train):
    hub.repos["me/sorted"] = {"main": {"train.jsonl": by_label.read_bytes()}}
    printed = train("sft", dataset_name="me/sorted", streaming=True, dry_run=True, **options)
    flag = "--streaming" if "max_train_samples" in options else "--shuffle_buffer_size"
    assert re.search(rf"\b8 rows.*{flag}", printed)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "reward"])
def test_a_long_answer_is_whole_or_its_row_is_dropped(recipe, tokens, train, models, tmp_path):
    rows = [{"question": "why", "chosen": "~" * length, "rejected": "no"} for length in (1500, 2500)]
    options = {"model_name_or_path": models(max_position_embeddings=2048), "max_length": None}
    record, *others = tokens(rows, recipe, max_dropped_fraction=0.5, **options)
    assert "~" * 1500 + "<|im_end|>" in MADE.decode(tiny.labelled(record)[0]) and len(others) == (recipe == "kto")
    printed = train(recipe, status=2, dataset_name=tmp_path / "rows.jsonl", **options)
    assert f"{tmp_path / 'rows.jsonl'}, line 2" in printed and "line 1" not in printed
    assert "--max_length" in printed and "--cut_long_rows" in printed


ASKED = [turn("user", "3 plus 4?")]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": ASKED, "reward_model": {"ground_truth": "7"}}, {"answer_columns": "reward_model.ground_truth"}),
        ({"messages": ASKED, "target": "7"}, {"answer_columns": "target"}),
        ({"problem": "3 plus 4?", "solution": "Count on four, which gives 7.", "answer": "7"}, {}),
        ({"question": "3 plus 4?", "final_answer": ["7"]}, {"answer_columns": "final_answer"}),
    ],
)
def test_the_reference_is_the_final_answer(row, options, tokens):
    question = json.loads(tokens([row] * 2, "grpo", **options)[0]["question"])
    assert (question["prompt"], question["reference"]) == (ASKED, "7")


def test_a_prompt_that_ends_in_a_begun_answer_is_refused(train, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": [*ASKED, turn("assistant", "It is")], "answer": "7"}])
    _, location, problem = train("grpo", status=2, dataset_name=path).partition(f"{path}, line 1")
    assert location and "prompt" in problem and "user" in problem


def test_any_change_to_the_package_makes_the_tokens_anew(tokens, tmp_path, monkeypatch):
    def entries():
        tokens([{"text": "red"}], cache_dir=tmp_path / "cache")
        return list(tmp_path.glob("cache/*/*/tokens.arrow"))

    [first] = entries()
    assert entries() == [first]
    digest, endings = cached.digest_files, Path(trainers.__file__).parent / "models/endings.py"
    monkeypatch.setattr(cached, "digest_files", lambda paths: digest(path for path in paths if path != endings))
    [second] = entries()
    assert second != first


@pytest.mark.slow
@pytest.mark.parametrize("document", [0, 1000])
def test_any_change_to_a_tokenised_corpus_is_refused_on_resuming(document, train, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    ids = np.arange(3, 300)
    for number in range(1001):
        np.save(corpus / f"{number}.npy", ids)
    (corpus / "Train.csv").write_text("".join(f"{number}.npy\n" for number in range(1001)))
    train("clm", dataset_name=corpus, max_steps=1)
    np.save(corpus / f"{document}.npy", np.append(ids[:-1], 5))
    assert "--resume_with_changed_data" in train("clm", status=2, dataset_name=corpus, max_steps=2)
