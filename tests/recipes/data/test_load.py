"""Sources, mixtures, held-out rows, the report, the cache and streams."""

import gc
import json
import re
import shutil
import weakref
from itertools import islice
from pathlib import Path

import huggingface_hub
import pytest

from recipes import sft
from recipes.data import encode
from recipes.inference.answers import Answer

from support import tiny

MADE = tiny.tokenizer()


def numbered(count, word="red"):
    return [{"text": f"{word} {number}"} for number in range(count)]


def texts(records):
    return [MADE.decode(record["input_ids"], skip_special_tokens=True) for record in records]


@pytest.mark.parametrize(
    ("split", "expected"), [("train[:3]", [0, 1, 2]), ("train[80%:]", [8, 9]), ("train[-1:]+train[1:2]", [9, 1])]
)
def test_slices(split, expected, tokens):
    assert texts(tokens(numbered(10), dataset_train_split=split)) == [f"red {number}" for number in expected]


def test_globs_and_folders_of_split_files(tokens, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name in ("train-1", "train-2", "test"):
        tiny.write_rows(folder / f"{name}.jsonl", numbered(1, name))
    assert texts(tokens(folder)) == texts(tokens(folder / "train*")) == ["train-1 0", "train-2 0"]


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_data_sets_with_configs_keep_their_text(streaming, hub, tokens):
    card = (
        "---\nconfigs:\n- config_name: small\n  data_files: small.csv\n- config_name: big\n  data_files: big.csv\n---\n"
    )
    files = {"README.md": card.encode(), "small.csv": b"text\n007\n1.10\nNA\n", "big.csv": b"text\nother\n"}
    hub.repos["me/set"] = {"main": files}
    assert texts(tokens("me/set", dataset_config="small", dataset_train_split="train[:2]", streaming=streaming)) == [
        "007",
        "1.10",
    ]


def test_mixtures_of_different_shapes(tokens, tmp_path):
    plain = str(tiny.write_rows(tmp_path / "a.jsonl", numbered(20, "plain")))
    chats = str(tiny.write_rows(tmp_path / "b.jsonl", tiny.rows("sft", 10)))

    def counts(**mixture):
        found = texts(tokens(None, **mixture))
        return sum("plain" in text for text in found), sum("plain" not in text for text in found)

    assert counts(dataset_mixture={"datasets": [{"id": plain, "weight": 0.25}, {"id": chats, "weight": 2}]}) == (5, 20)
    assert counts(datasets=[{"path": plain, "fraction": 1}, {"path": "json", "data_files": chats, "fraction": 2}]) == (
        5,
        10,
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_held_out_rows_share_no_prompt_with_the_rest(streaming, settings, tmp_path):
    rows = [{"prompt": f"why {number % 20}\n", "completion": f"red {number}"} for number in range(60)]
    trainer = sft.build(
        settings(
            "sft", dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), eval_fraction=0.25, streaming=streaming
        )
    )
    held, rest = (
        {text.partition("\n")[0] for text in texts(islice(part, 60))}
        for part in (trainer.eval_dataset, trainer.train_dataset)
    )
    assert held and not held & rest and len(held | rest) == 20
    assert streaming or len(trainer.eval_dataset) == 15


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_the_report_accounts_for_every_row(streaming, train, tmp_path):
    good = [{"prompt": f"why {number}", "chosen": " red", "rejected": " blue"} for number in range(20)]
    odd = [
        good[0] | {"chosen": None},
        good[0] | {"rejected": " red"},
        good[0] | {"prompt": "cat " * 200},
        {"prompt": "x"},
    ]
    path, held = tiny.write_rows(tmp_path / "a.jsonl", odd + good), tiny.write_rows(tmp_path / "b.jsonl", good[:2])
    options = {"skip_bad_rows": True, "cut_long_rows": True, "streaming": streaming, "max_steps": 12}
    printed = train("dpo", dataset_name=path, eval_dataset_name=held, **options)
    report = tiny.read_json(tmp_path, "run/data_report.json")
    places = {why: entry["examples"] for why, entry in (report["train"]["dropped"] | report["train"]["cut"]).items()}
    reasons = ("empty answer", "equal sides", "prompt cut", "bad row")
    assert places == {why: [f"{path}, line {line}"] for line, why in enumerate(reasons, 1)}
    assert (report["train"]["rows_read"], report["train"]["rows_kept"], report["shared_prompts"]) == (24, 21, 2)
    assert report["train"]["length_percentiles"]["max"] > 200
    [printed_line] = [line for line in printed.splitlines() if "equal sides" in line]
    assert f"{path}, line 2" in printed_line and "1" in printed_line.split()


def test_dropping_over_a_fifth_stops_and_names_the_flags(train, tokens, tmp_path):
    rows = [{"prompt": "cat " * 200 * (number < 2) + "why", "completion": " red"} for number in range(5)]
    printed = train("sft", status=2, dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows))
    assert re.search(r"\b2\b.*\b5 train", printed)
    assert "--max_length" in printed and "--max_dropped_fraction 0.4" in printed
    assert len(tokens(rows, max_dropped_fraction=0.4)) == 3


@pytest.mark.parametrize(("rows", "expected"), [(7, 7), (80, 50)])
def test_sanity_check(rows, expected, tokens):
    assert len(tokens(numbered(rows), sanity_check=True)) == expected


@pytest.fixture
def tokenised(monkeypatch):
    """The sizes of the chunks that reach the tokenizer."""
    sizes, encode_chunk = [], encode.encode_chunk
    monkeypatch.setattr(
        encode, "encode_chunk", lambda format, rows: sizes.append(len(rows)) or encode_chunk(format, rows)
    )
    return sizes


def test_the_cache_is_used_and_an_edit_is_noticed(tokens, tokenised):
    assert tokens(numbered(3)) == tokens(numbered(3)) and tokenised == [3]
    assert texts(tokens(numbered(3, "cat")))[0] == "cat 0"


def test_several_workers_give_the_same_tokens(tokens, monkeypatch, tmp_path):
    monkeypatch.setattr(encode, "CHUNK_ROWS", 3)
    assert tokens(numbered(20), dataset_num_proc=2, cache_dir=tmp_path / "other") == tokens(numbered(20))


@pytest.mark.parametrize("recipe", ["sft", "dpo", "kto", "clm"])
def test_a_chunk_is_freed_without_the_garbage_collector(recipe, tokens, monkeypatch):
    """Long rows make few objects, so the collector hardly runs, and what waits for it piles up."""
    batches, alive = weakref.WeakSet(), []

    class Watched(encode.Tokeniser):
        def __init__(self, *arguments):
            alive.append(len(batches))
            batches.add(self)
            super().__init__(*arguments)

    monkeypatch.setattr(encode, "Tokeniser", Watched)
    monkeypatch.setattr(encode, "CHUNK_ROWS", 4)
    rows = tiny.rows(recipe, 24)
    if recipe == "sft":
        for row in rows[::4]:
            row["answer"] = "cat " * 200  # it is dropped as too long
    gc.disable()
    try:
        tokens(rows, recipe, max_dropped_fraction=0.5)
    finally:
        gc.enable()
    assert len(alive) >= 6 and max(alive) == 0


def test_a_stream_is_shuffled_by_its_seed_and_resumes_without_tokenising_all_again(
    settings, tokenised, monkeypatch, tmp_path
):
    monkeypatch.setattr(encode, "CHUNK_ROWS", 10)
    path = tiny.write_rows(tmp_path / "a.jsonl", numbered(100))

    def stream(seed):
        return sft.build(
            settings("sft", dataset_name=path, streaming=True, shuffle_buffer_size=30, seed=seed)
        ).train_dataset

    first, resumed = stream(1), stream(1)
    order = texts(islice(first, 200))
    assert sorted(order[:100]) == sorted(order[100:]) == sorted(row["text"] for row in numbered(100))
    assert order[:100] != order[100:] and order[:100] != texts(islice(stream(2), 100))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict(175))), 175)
    tokenised.clear()
    assert texts(islice(resumed, 25)) == order[175:] and sum(tokenised) == 30


def test_control_characters_in_data_never_reach_the_terminal(train, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a\x1b[2Jb", "\x1b[1m": 1}])
    printed = train("clm", dry_run=True, dataset_name=path)
    assert "\x1b" not in printed and "a\\x1b[2Jb" in printed


def test_an_output_file_never_replaces_data(train, cli, models, tmp_path):
    for rows in (numbered(2), [{"input_ids": [5, 6]}]):
        path = tiny.write_rows(tmp_path / "mine.jsonl", rows)
        printed = train("sft", status=2, dataset_name=path, dry_run=True, dump_tokens=path)
        assert "--dump_tokens" in printed and str(path) in printed
        printed = cli("generate", status=2, model_name_or_path=models(), prompt="a", output_file=path)
        assert "--output_file" in printed and str(path) in printed
        assert tiny.read_rows(path) == rows


def test_no_file_of_a_folder_or_an_archive_goes_unnoticed(tokens, train, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name in ("blood-test.txt", "license_plates.txt", "LICENSE.txt", "notes.odt"):
        (folder / name).write_text(name)
    assert texts(tokens(folder)) == ["blood-test.txt", "license_plates.txt"]
    assert "notes.odt" in train("sft", dataset_name=folder, dry_run=True)
    archive = shutil.make_archive(tmp_path / "a.txt", "zip", folder)
    printed = train("sft", status=2, dataset_name=archive)
    assert archive in printed and "4" in printed.split()


def test_exact_match_gets_whole_references_from_rows_that_were_cut(settings, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "why", "answer": "red " * 50 + "#### 42"}])
    trainer = sft.build(
        settings("sft", eval_dataset_name=path, max_length=32, cut_long_rows=True, metrics="exact_match")
    )
    callback = trainer.callback_handler.callbacks[0]
    assert callback.score([Answer.from_text("42")], trainer.state) == {"exact_match": [1]}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_gated_data_set_says_how_to_get_access(streaming, hub, train):
    name = f"me/gated-{streaming}"
    hub.repos[name], hub.gated = {"main": {"README.md": b"", "train.csv": b"text\nred\n"}}, {name}
    printed = train("sft", status=2, dataset_name=name, streaming=streaming)
    assert "ask first" in printed  # the stand-in hub's own reason
    assert "hf auth login" in printed


@pytest.mark.slow
def test_after_a_dry_run_and_a_download_the_job_runs_offline(hub, train, models, data, tmp_path, monkeypatch):
    for name, folder in (("me/offline-model", models()), ("me/offline-rows", data["sft"])):
        hub.repos[name] = {"main": {path.name: path.read_bytes() for path in Path(folder).iterdir()}}
    options = {"model_name_or_path": "me/offline-model", "dataset_name": "me/offline-rows", "use_peft": True}
    train("sft", dry_run=True, **options)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert "hf download me/offline-model" in train("sft", status=2, **options)
    huggingface_hub.snapshot_download("me/offline-model")
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        hub.requests = 0
        train("sft", max_steps=2, **options)
        assert "--dry_run" in train("sft", status=2, **options | {"dataset_name": "me/never-read"})
        assert hub.requests == 0
    assert "checkpoint-2" in train("sft", **options)  # online again, it is the same run
