"""Multiple choice and classifiers, against plain forward passes."""

import csv
import json

import openpyxl
import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes import evaluate, generate
from trainers import Refusal

from support import tiny

MADE = tiny.tokenizer()
LABELS = ["cat", "cat runs", "dog"]
TICKETS = [{"question": f"{word} {number}", "answer": LABELS[number % 3]} for number, word in enumerate(tiny.WORDS * 2)]


def log_prob(model, prompt, answer):
    start, whole = MADE.encode(prompt), MADE.encode(prompt + answer)
    return tiny.log_prob(model, whole, [-100] * len(start) + whole[len(start) :])[0]


def asked(question):
    return MADE.apply_chat_template([tiny.turn("user", question)], tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("kind", ["llama", "bloom"], ids=["compact", "stock"])
def test_rows_with_choices_are_scored_as_lm_eval_does(kind, models, tmp_path):
    rows = [
        {"prompt": f"{word}:", "choices": [word, "a b c d", "red cat runs"][: 2 + number % 2], "answer": number % 2}
        for number, word in enumerate(tiny.WORDS)
    ]
    found = evaluate.run(models(kind), dataset_name=rows, output_dir=tmp_path)
    model = AutoModelForCausalLM.from_pretrained(models(kind))
    for row, result in zip(rows, found["rows"], strict=True):
        scores = torch.tensor([log_prob(model, row["prompt"], f" {choice}") for choice in row["choices"]])
        by_character = scores / torch.tensor(list(map(len, row["choices"])))
        assert result["probability"] == pytest.approx(scores.softmax(0).max().item(), abs=1e-4)
        assert result["choice_accuracy"] == (scores.argmax() == row["answer"])
        assert result["choice_accuracy_norm"] == (by_character.argmax() == row["answer"])
    assert found["models"][models(kind)]["metrics"].keys() == {"choice_accuracy", "choice_accuracy_norm"}


def test_spaces_that_are_an_added_token_are_scored_with_their_choice(models, tmp_path):
    rows = [{"prompt": "why:", "choices": ["cat", "cat  "], "answer": 0}]
    [result] = evaluate.run(models(markers=(*tiny.MARKERS, "  ")), dataset_name=rows, output_dir=tmp_path)["rows"]
    assert result["probability"] > 0.9


def test_the_question_runs_once_for_all_its_choices(models, tmp_path):
    rows = [{"prompt": "red " * 200 + "why", "choices": tiny.WORDS, "answer": 0}]
    positions = []

    def count(module, args):
        if isinstance(module, torch.nn.Embedding):
            positions.append(args[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        evaluate.run(models(), dataset_name=rows, output_dir=tmp_path)
    assert 200 < sum(positions) < 2 * 200 + 100  # with the check at the start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (["brick", "plum"], 1), (["brick", "plum"], "B"), (["brick", "plum"], "plum"), ('["brick", "plum"]', "1"),
        ({"text": ["brick", "plum"], "label": ["1", "2"]}, "2"), ({"A": "brick", "B": "plum"}, "B"), (["1", "plum"], 1),
    ],
)  # fmt: skip
def test_sft_trains_on_the_right_choice(choices, answer, tokens):
    assert tokens([{"question": "why", "choices": choices, "answer": answer}]) == tokens(
        [{"question": "why", "answer": "plum"}]
    )
    [raw] = tokens([{"prompt": "why:", "choices": choices, "answer": answer}])
    assert tiny.trained_texts(raw, MADE) == [" plum</s>"]


@pytest.mark.parametrize(
    ("choices", "answer", "problem"),
    [
        (["a", "b"], 3, "'3'"),
        ("a or b", "a", "--columns choices="),
        ('["1", "2"]', "1", "index"),
        ([1, 2, 3], 2, "index"),
    ],
)
def test_a_choice_in_doubt_is_a_bad_row(choices, answer, problem, train, tokens, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "why", "choices": choices, "answer": answer}])
    error = train("sft", status=2, dataset_name=path).partition("error:")[2]
    assert "a.jsonl, line 1" in error and problem in error
    assert tokens(path, columns="choices=") == tokens([{"question": "why", "answer": answer}])


@pytest.fixture
def classifier(train, tmp_path):
    train("sft", dataset_name=tiny.write_rows(tmp_path / "train.jsonl", TICKETS[:12]), max_steps=20, learning_rate=1e-2)
    return tmp_path / "run"


def test_a_classifier_gives_a_label_with_its_probability_and_a_summary(classifier, tmp_path, capsys):
    (tmp_path / "labels.txt").write_text("\r\n".join(LABELS) + "\r\n\r\n", encoding="utf-8-sig")
    held = TICKETS[12:34]
    by_file, by_run = (
        evaluate.run(classifier, dataset_name=held, choices=source, output_dir=tmp_path / "out")
        for source in (tmp_path / "labels.txt", classifier)
    )
    assert by_file == by_run
    model, given, sureness = AutoModelForCausalLM.from_pretrained(classifier), [], []
    for row in held:
        scores = torch.tensor([log_prob(model, asked(row["question"]), f"{label}<|im_end|>") for label in LABELS])
        given.append(LABELS[scores.argmax()])
        sureness.append(scores.softmax(0).max().item())
    assert [row["answer"] for row in by_file["rows"]] == given and len(set(given)) > 1
    assert [row["probability"] for row in by_file["rows"]] == pytest.approx(sureness, abs=1e-4)
    pairs = [(row["answer"], answer) for row, answer in zip(held, given, strict=True)]
    f1 = [2 * pairs.count((label, label)) / sum(pair.count(label) for pair in pairs) for label in LABELS]
    entry = by_file["models"][str(classifier)]
    report, hits = entry["labels"]["answer"], [a == b for _, (a, b) in sorted(zip(sureness, pairs, strict=True))]
    assert entry["metrics"]["macro_f1"]["value"] == report["macro_f1"] == pytest.approx(sum(f1) / 3)
    assert report["commonest_label"] == {"label": "cat", "accuracy": 8 / 22}
    assert report["surest"] == {"half": sum(hits[-11:]) / 11, "nine tenths": sum(hits[-20:]) / 20}
    assert "confus" in capsys.readouterr().out.lower()


def test_choices_that_cant_be_used_are_refused(models, trained, tmp_path):
    trained("sft")
    (tmp_path / "other.txt").write_text("bird\ntree\n")
    for source, problem in {"run": f"{tmp_path.name}/run", "gone.txt": "gone.txt", "other.txt": "row 1"}.items():
        with pytest.raises(Refusal, match=problem) as refusal:
            evaluate.run(models(), dataset_name=TICKETS, choices=tmp_path / source, output_dir=tmp_path / "out")
        assert "--choices" in str(refusal.value)


def test_a_served_model_is_held_to_the_choices(serve, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    server = serve(lambda body: json.dumps({"answer": "dog"}))
    options = {"base_url": server.url, "choices": tmp_path / "labels.txt", "output_dir": tmp_path}
    metrics = evaluate.run("big", dataset_name=TICKETS, **options)["models"]["big"]["metrics"]
    assert (metrics["choice_accuracy"]["value"], metrics["macro_f1"]["value"]) == pytest.approx((1 / 3, 0.5 / 3))
    as_they_are, with_labels_listed = server.bodies[: len(TICKETS)], server.bodies[len(TICKETS) :]
    assert not any("response_format" in body for body in as_they_are)
    schemas = [body["response_format"]["json_schema"]["schema"] for body in with_labels_listed]
    assert [schema["properties"]["answer"]["enum"] for schema in schemas] == [LABELS] * len(TICKETS)
    server.reply = lambda _: json.dumps({"answer": "banana"})
    assert generate.run("big", base_url=server.url, prompt="why", choices=LABELS)[0]["answer"] == ""


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_table_comes_back_with_its_columns_and_the_answer_as_text(kind, classifier, tmp_path):
    table = [["Id", "question", "Answer", "Note"], ["007", 'why, "é"\nso', "", "=1+1"], ["-5", "how", "dog", "@home"]]
    if kind == "csv":
        with (tmp_path / "in.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows(table)
    else:
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.active["D2"].data_type = "s"
        book.save(tmp_path / "in.xlsx")
    options = {"dataset_name": tmp_path / f"in.{kind}", "choices": classifier, "output_file": tmp_path / "out.csv"}
    for _ in range(2):
        results = generate.run(classifier, **options)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == [*table[0], "model_answer", "probability", "(cells escaped with ')"]
    assert [row[:4] for row in rows] == [["'007", 'why, "é"\nso', "", "'=1+1"], ["-5", "how", "dog", "'@home"]]
    assert [(row[4], float(row[5])) for row in rows] == [(one["answer"], one["probability"]) for one in results]
    (tmp_path / "out.csv").write_text("my corrections")
    with pytest.raises(Refusal, match="--output_file"):
        generate.run(classifier, **options)
    assert (tmp_path / "out.csv").read_text() == "my corrections"
