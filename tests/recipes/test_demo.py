import re

import pytest

from recipes import demo

from support import tiny
from support.printed_lines import has_line


def test_the_samples_answers_are_right_and_its_test_questions_are_new():
    train, test = (tiny.read_rows(demo.SETTINGS["dataset_name"] / f"{split}.jsonl") for split in ("train", "test"))
    assert not {row["question"] for row in train} & {row["question"] for row in test}
    for row in train + test:
        first, second = map(int, re.findall(r"\d+", row["question"]))
        assert int(re.findall(r"\d+", row["answer"])[-1]) in (first + second, abs(first - second), first * second)


@pytest.mark.slow
def test_the_demos_settings_learn_show_samples_and_run_twice(cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        printed = cli("demo", model_name_or_path=models(), max_new_tokens=2, use_cpu=True, bf16=False)
        report = tiny.read_json("outputs/demo/data_report.json")["train"]
        assert (report["rows_read"], report["rows_kept"]) == (96, 96) and has_line(printed, "sample", "step 16")
        before, after = tiny.logged("outputs/demo", "eval_perplexity")
        assert after < before
