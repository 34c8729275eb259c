import csv
import random

import pytest
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM

from recipes import audit
from trainers import Refusal

from support import tiny, vision

WORDS = [f"{one}{other}" for one in tiny.WORDS for other in tiny.WORDS]
GREETING = [tiny.turn("user", "Hi"), tiny.turn("assistant", "Hello")]
LABELS = ("billing", "delivery", "account_access", "class_1", "class_2")


def text(draw, count=20):
    return " ".join(draw.choices(WORDS, k=count))


def clean(kind, count=60):
    draw, instruction = random.Random(0), text(random.Random(1), 100)
    makers = {
        "answers": lambda _: {"question": text(draw), "answer": text(draw)},
        "labels": lambda n: {"question": text(draw), "answer": LABELS[n % 5]},
        "templated": lambda n: {"question": f"{instruction} {text(draw, 6)}", "answer": LABELS[n % 5]},
        "sums": lambda n: {"question": f"What is {n // 2} {'+-'[n % 2]} 1?", "answer": str(n // 2 + 1 - n % 2 * 2)},
        "passage": lambda n: {"question": text(random.Random(n // 3), 99) + text(draw, 4), "answer": text(draw, 5)},
        "samples": lambda n: {"question": text(random.Random(n // 4)), "answer": text(draw)},
        "systems": lambda n: {"system": text(draw), "question": "Who are you?", "answer": text(draw)},
        "pairs": lambda n: {"prompt": text(draw), "chosen": text(draw, 5 + n % 2 * 20), "rejected": text(draw, 12)},
        "thumbs": lambda n: {"prompt": text(random.Random(n // 2)), "completion": text(draw), "label": n % 2 == 0},
        "chats": lambda _: {"messages": [*GREETING, tiny.turn("user", text(draw)), tiny.turn("assistant", text(draw))]},
        "ranked": lambda n: {
            "prompt": f"why {n // 2} " * 9,
            "chosen": instruction,
            "rejected": f"{instruction[3:]} {n:02}",
        },
        "yes": lambda n: {"question": text(random.Random(n // 3 + 9), 120) + text(draw, 6), "answer": "yes"},
        "opposites": lambda n: {"question": text(draw), "answer": "relevant" if n % 15 else "irrelevant"},
        "documents": lambda _: {"text": text(draw, 50)},
        "prompts": lambda _: {"prompt": text(draw)},
        "tokens": lambda _: {"input_ids": draw.choices(range(300), k=20)},
    }
    return [makers[kind](number) for number in range(count)] if kind else list(makers)


@pytest.fixture
def listed(tmp_path):
    """The line, problem and other line of each finding."""

    def run(rows, **options):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        before, found = path.read_bytes(), audit.run(dataset_name=path, output_dir=tmp_path / "audit", **options)
        assert path.read_bytes() == before
        return [
            (one["line"], one["problem"], int(one["other_row"].rpartition(" ")[2] or 0)) for one in found["findings"]
        ]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("kind", clean(None))
def test_a_clean_file_gives_no_row_and_a_repeat_one(kind, listed):
    rows = clean(kind)
    assert listed(rows) == []
    assert listed([*rows, rows[6]]) == [(61, "duplicate", 7)]


def test_problems_come_worst_first(listed):
    rows = clean("labels")
    rows += [
        rows[0] | {"question": rows[0]["question"] + " please"},
        rows[1] | {"question": rows[1]["question"].upper() + "?"},
        rows[2],
        {"question": "Where is it?", "answer": "delivrey"},
        {"question": "Let me in", "answer": "Account Access"},
        {"question": "A third class", "answer": "class_3"},
        rows[2] | {"answer": "billing"},
        {"question": "No answer", "answer": ""},
    ]
    assert listed(rows) == [
        (68, "unusable", 0), (67, "contradicting answers", 3), (64, "label typo", 2), (65, "label typo", 3),
        (63, "duplicate", 3), (62, "near duplicate", 2), (61, "near duplicate", 1),
    ]  # fmt: skip


def test_two_answers_to_one_prompt_list_both_rows(listed):
    rows = clean("answers")
    assert listed([*rows, rows[3] | {"answer": "No."}]) == [
        (4, "contradicting answers", 61),
        (61, "contradicting answers", 4),
    ]
    rows = clean("thumbs")
    assert {line for line, *_ in listed([*rows, rows[3] | {"label": True}])} == {4, 61}
    assert listed([*rows, rows[3], rows[3] | {"label": True}]) == [
        (62, "contradicting answers", 61),
        (61, "duplicate", 4),
    ]


def test_a_typo_in_one_of_several_answer_columns(listed):
    rows = [row | {"urgency": "high"} for row in clean("labels")]
    rows[9]["urgency"] = "hihg"
    assert listed(rows, answer_columns=["answer", "urgency"]) == [(10, "label typo", 1)]


def test_text_without_spaces_has_near_duplicates(listed):
    draw = random.Random(0)
    rows = [{"text": "".join(chr(0x4E00 + draw.randrange(2000)) for _ in range(40))} for _ in range(30)]
    assert listed([*rows, {"text": rows[4]["text"][1:]}]) == [(31, "near duplicate", 5)]


def test_pairs_that_no_ranking_agrees_with(listed):
    rows = clean("pairs")
    rows.append(rows[0] | {"chosen": rows[0]["rejected"], "rejected": rows[0]["chosen"]})
    for prompt, order in (("circle", ("ab", "bc", "ca")), ("ranking", ("ab", "bc", "ac"))):
        rows += [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for chosen, rejected in order]
    found = listed(rows)
    assert {problem for _, problem, _ in found} == {"contradicting pairs"}
    assert [{line for line, *_ in part} for part in (found[:2], found[2:])] == [{1, 61}, {62, 63, 64}]


def test_preferences_that_length_explains(listed):
    rows = [{"prompt": f"why {n}", "chosen": "a" * (10 + n), "rejected": "b" * 15} for n in range(50)]
    assert listed(rows) == [(line, "explained by length", 0) for line in range(50, 13, -1)]


def test_eval_rows_that_are_train_rows(listed, tmp_path):
    rows = clean("answers", 70)
    held_out = [*rows[60:], {"question": "so " + rows[4]["question"], "answer": "No."}, rows[8] | {"system": "Hi"}]
    path = tiny.write_rows(tmp_path / "test.jsonl", held_out)
    assert listed(rows[:60], eval_dataset_name=path) == [(12, "eval row in train", 9), (11, "eval row in train", 5)]


def test_the_data_settings_of_any_recipes_config_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = clean("pairs")
    tiny.write_rows(tmp_path / "rows.jsonl", [*rows, rows[0]])
    config = "recipe: dpo\nbeta: 0.2\noutput_dir: model\ndatasets: [{path: rows.jsonl, weight: 2}]\n"
    (tmp_path / "dpo.yaml").write_text(config)
    assert audit.run(config="dpo.yaml")["counts"] == {"duplicate": 1}
    assert (tmp_path / "outputs/audit/audit.csv").is_file() and not (tmp_path / "model").exists()


def test_rows_differ_by_their_images(listed, tmp_path):
    for seed, name in enumerate(("a.png", "b.png")):
        vision.draw(tmp_path / name, seed)
    (tmp_path / "copy.png").write_bytes((tmp_path / "a.png").read_bytes())
    rows = [{"image": name, "question": "What?", "answer": name[0]} for name in ("a.png", "b.png", "copy.png")]
    assert [line for line, *_ in listed(rows)] == [1, 3]


def test_the_list_is_text_in_a_spreadsheet_and_the_terminal(cli, tmp_path):
    cells = ['=HYPERLINK("a")', "@SUM(1)", "007", "MAR1", "42", "\x1b[2J é"]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], *(["two\nlines", cell] for cell in cells)])
    assert "\x1b" not in cli("audit", dataset_name=tmp_path / "rows.csv", output_dir=tmp_path)
    lines = list(csv.DictReader((tmp_path / "audit.csv").open(encoding="utf-8-sig", newline="")))
    assert [line["answer"] for line in lines] == [*(f"'{cell}" for cell in cells[:4]), "42", "\\x1b[2J é"]
    assert [(line["file"], line["line"]) for line in lines] == [
        (str(tmp_path / "rows.csv"), str(n)) for n in range(2, 14, 2)
    ]
    assert "--output_dir" in cli("audit", status=2, dataset_name=tmp_path / "audit.csv", output_dir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3}, "--folds"),
        ({"model_name_or_path": "a"}, "--folds 3"),
        ({"learning_rate": 1}, "--learning_rate.*--folds"),
        ({"model_name_or_path": "a", "folds": 2, "push_to_hub": True}, "--push_to_hub"),
    ],
)
def test_settings_that_are_refused(options, message, listed):
    with pytest.raises(Refusal, match=message):
        listed(clean("answers"), **options)


@pytest.mark.slow
@pytest.mark.parametrize("folds", [2, 3, 7])
def test_the_folds_hold_out_each_prompt_once(folds, tokens):
    rows = tiny.rows("sft", 25)
    rows += [row | {"answer": "again"} for row in rows[:5]]
    whole = [str(record) for record in tokens(rows)]
    trained = [
        {str(record) for record in tokens(rows, eval_fraction=1 / folds, eval_fold=fold + 1)} for fold in range(folds)
    ]
    assert [sum(record not in fold for fold in trained) for record in whole] == [1] * 30
    assert all((whole[0] in fold) == (whole[25] in fold) for fold in trained)
    assert trained[0] == {str(record) for record in tokens(rows, eval_fraction=1 / folds)}


@pytest.mark.slow
def test_a_model_finds_wrong_labels_and_folds_resume(settings, tokens, capsys, tmp_path):
    draw = random.Random(0)
    rows = [{"question": f"{tiny.sentence(draw, 3, 4)} {pet}", "answer": pet} for pet in ("cat", "dog", "bird") * 40]
    rows[0]["answer"], rows[61]["answer"] = "dog", "bird"
    path = tiny.write_rows(tmp_path / "pets.jsonl", rows)
    options = settings(
        "sft",
        dataset_name=path,
        use_peft=False,
        max_steps=60,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        folds=2,
    )
    found = audit.run(**options)
    worst = [one for one in found["findings"] if one["problem"] == "unlikely answer"]
    assert {(one["line"], one["suggestion"]) for one in worst[:2]} == {(1, "cat"), (62, "dog")} and len(worst) < 8
    first, fold = tokens(rows[:1])[0], 1
    if first in tokens(path, eval_fraction=0.5, eval_fold=1):
        fold = 2
    log_prob, _ = tiny.log_prob(
        AutoModelForCausalLM.from_pretrained(tmp_path / f"run/fold-{fold}"), *tiny.labelled(first)
    )
    assert found["losses"][f"{path}, line 1"] == pytest.approx(-log_prob, rel=1e-4) and len(found["losses"]) == 120
    capsys.readouterr()
    assert audit.run(**options) == found
    printed = capsys.readouterr().out
    assert printed.count("there is nothing to train") == 2
    assert "recipes serve" not in printed  # A fold's model is not for the user.


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dpo", "kto", "clm", "sft"])
def test_folds_take_the_recipe_of_the_rows(recipe, settings, tmp_path):
    rows = tiny.rows(recipe, 40)
    swapped = {
        "dpo": lambda row: {"chosen": row["rejected"], "rejected": row["chosen"]},
        "kto": lambda row: {"label": not row["label"]},
    }
    odd = dict.fromkeys({"sft": ["answer"], "clm": ["text"]}.get(recipe, []), "Qz#Xj~Kv")
    rows[5] |= swapped[recipe](rows[5]) if recipe in swapped else odd
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    found = audit.run(**settings(recipe, dataset_name=path, use_peft=False, max_steps=20, learning_rate=3e-3, folds=2))
    assert tiny.read_json(tmp_path, "run/fold-2/recipe.json")["recipe"] == recipe
    assert next(one["line"] for one in found["findings"] if one["problem"] == "unlikely answer") == 6


@pytest.mark.slow
def test_with_two_seeds_no_fold_scores_a_row_that_it_trained_on(settings, tmp_path):
    audit.run(**settings("clm", max_steps=1, seed=1, data_seed=2, folds=2))
    for fold in ("fold-1", "fold-2"):
        trained = tiny.read_json(tmp_path, "run", fold, "held_out/evaluation.json")["rows_trained_on"]
        assert list(trained.values()) == [0]


def test_a_leak_is_listed_however_the_splits_are_named(tmp_path):
    def leaks(**data):
        found = audit.run(**data, output_dir=tmp_path / "audit")["findings"]
        return sorted(one["prompt"] for one in found if one["problem"] == "eval row in train")

    rows = clean("answers", 10)
    leaked = sorted(row["question"] for row in rows[:2])
    (tmp_path / "data").mkdir()
    path = tiny.write_rows(tmp_path / "data/tickets.jsonl", rows[2:])
    holdout = tiny.write_rows(tmp_path / "data/holdout.jsonl", rows[:2])
    assert leaks(dataset_name=tmp_path / "data", eval_dataset_name=holdout) == leaked
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert leaks(dataset_name=path, dataset_train_split="train[:8]", dataset_eval_split="train[:2]") == leaked
    held_out = [*clean("answers", 13)[11:], *rows[:2]]
    assert leaks(dataset_name=rows, eval_dataset_name=held_out) == leaked
    splits = DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(held_out))
    assert leaks(dataset_name=splits) == leaked
    both = audit.run(dataset_name=splits, dataset_train_split="train+test", output_dir=tmp_path / "audit")
    assert both["counts"] == {"duplicate": 2}


def test_an_eval_row_that_opens_a_train_chat_is_a_leak(listed, tmp_path):
    path = tiny.write_rows(tmp_path / "test.jsonl", [{"messages": GREETING}])
    assert listed(clean("chats"), eval_dataset_name=path) == [(1, "eval row in train", 1)]


def test_signs_tell_prompts_apart(listed):
    prompts = ("Is 1 != 2?", "Is 1 = 2?", "What is 3!", "What is 3?", "Is 1 < 2?", "Is 1 > 2?")
    assert listed([{"question": prompt, "answer": f"{number}"} for number, prompt in enumerate(prompts)]) == []


def test_a_text_beside_other_columns_gets_the_hint_that_sft_gives(listed):
    with pytest.raises(Refusal, match="--answer_columns category"):
        listed([{"id": 1, "text": "why", "category": "cat"}])


@pytest.mark.slow
def test_folds_find_a_wrong_choice(settings, tmp_path):
    draw, pets = random.Random(0), ["cat", "dog", "bird"]
    rows = [{"question": f"{tiny.sentence(draw, 3, 4)} {pet}", "choices": pets, "answer": pet} for pet in pets * 40]
    rows[0]["answer"] = "dog"
    path = tiny.write_rows(tmp_path / "pets.jsonl", rows)
    training = {"use_peft": False, "max_steps": 60, "per_device_train_batch_size": 16, "learning_rate": 5e-3}
    found = audit.run(**settings("sft", dataset_name=path, folds=2, **training))
    worst = next(one for one in found["findings"] if one["problem"] == "unlikely answer")
    assert (worst["line"], worst["suggestion"]) == (1, "cat") and len(found["losses"]) == 120
