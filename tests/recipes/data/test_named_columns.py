"""Dotted paths in every flag, class labels, tables without a header, and where images are looked for."""

import json
import unicodedata

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Audio, ClassLabel, Dataset, Features, List, Value

import recipes
from recipes.data.read.images import ImageFinder
from recipes.data.types import BadRow

from support import tiny, vision
from support.tiny import turn

MADE = tiny.tokenizer()
PLAIN = {"question": "why", "answer": "red"}
NESTED = {"Input": {"Body.Text": "why", "n": 1}, "label.responses": ["red"], "log": [{"good": "red", "bad": "dog"}]}


def answers(records):
    return [text.removesuffix("<|im_end|>") for record in records for text in tiny.trained_texts(record, MADE)]


@pytest.mark.parametrize(
    ("recipe", "flags", "same_row"),
    [
        ("sft", {"columns": "question=input.Body.Text,answer=label.responses.0"}, PLAIN),
        ("sft", {"prompt_template": "{input.body.text}", "answer_columns": "label.responses.-1"}, PLAIN),
        ("sft", {"columns": "question=input.Body.Text", "answer_columns": "log.0.good"}, PLAIN),
        ("clm", {"dataset_text_field": "input.Body.Text"}, {"text": "why"}),
        (
            "dpo",
            {"columns": "question=input.Body.Text,chosen=log.0.good,rejected=log.0.bad"},
            {"question": "why", "chosen": "red", "rejected": "dog"},
        ),
        (
            "dpo",
            {"columns": "question=input.Body.Text,response_a=log.0.good,response_b=log.0.bad,a_wins=input.n"},
            {"question": "why", "chosen": "red", "rejected": "dog"},
        ),
    ],
)
def test_a_dotted_path_works_in_every_flag_and_format(recipe, flags, same_row, tokens, tmp_path):
    pd.DataFrame([{name: json.dumps(value) for name, value in NESTED.items()}]).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame([NESTED]).to_parquet(tmp_path / "a.parquet")
    expected = tokens([same_row], recipe)
    for source in ([NESTED], tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert tokens(source, recipe, **flags) == expected


def test_a_column_that_holds_a_path_is_used_and_an_empty_one_is_an_empty_answer():
    rows = [NESTED] * 4 + [NESTED | {"label.responses": None}]
    report = recipes.encode(rows, MADE, prompt_template="{input.n}", answer_columns="label.responses.0").report["train"]
    assert [note for note in report["notes"] if "not used" in note] == ["columns not used: log"]
    assert report["dropped"]["empty answer"]["count"] == 1


def test_a_trained_model_follows_its_paths_again(train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [NESTED, NESTED | {"label.responses": ["cat"]}] * 2)
    train("sft", dataset_name=path, columns="question=input.Body.Text", label_column="label.responses.0", do_eval=False)
    [result] = recipes.generate.run(tmp_path / "run", dataset_name=[{"Input": NESTED["Input"]}], max_new_tokens=1)
    assert result["prompt"] == [turn("user", "why")] and result["answer"] in ("red", "cat")


def test_choices_that_the_template_shows_are_still_the_rows_choices(tokens, models, tmp_path):
    rows = [{"question": "why", "choices": ["dog", "red"], "answer": 1}]
    template = "{question} {choices}"
    assert tokens(rows, prompt_template=template) == tokens([{"question": 'why ["dog", "red"]', "answer": "red"}])
    evaluation = recipes.evaluate.run(models(), dataset_name=rows, prompt_template=template, output_dir=tmp_path / "e")
    assert "choice_accuracy" in evaluation["rows"][0]
    as_text = [{"question": "why", "choices": "A) dog B) red", "answer": "B"}]
    assert answers(tokens(as_text, prompt_template=template)) == ["B"]


@pytest.mark.parametrize("key", ["arguments", "args", "parameters"])
@pytest.mark.parametrize("flag", ["columns", "answer_columns", None])
def test_calls_to_a_rows_tools_are_calls_under_any_usual_key(key, flag, tokens):
    tools = [{"name": "count", "parameters": {}}]
    call = {"name": "count", key: {"item": "pear"}}
    standard = {"type": "function", "function": {"name": "count", "arguments": {"item": "pear"}}}
    expected = tokens(
        [{"messages": [turn("user", "why"), turn("assistant", "") | {"tool_calls": [standard]}], "tools": tools}],
        max_length=500,
    )
    assert "pear" in answers(expected)[0]
    if flag:
        row = {"query": "why", "answers": json.dumps([call]), "tools": json.dumps(tools)}
        flags = {"columns": "answer=answers"} if flag == "columns" else {"answer_columns": "answers"}
    else:
        row = {"messages": [turn("user", "why"), turn("assistant", "") | {"tool_calls": [call]}], "tools": tools}
        flags = {}
    assert tokens([row], max_length=500, **flags) == expected


def labelled(**columns):
    names = ClassLabel(names=["red", "cat"])
    features = {"question": Value("string"), "kind": names, "tags": List(names), "choices": List(Value("string"))}
    return Dataset.from_dict(columns, Features({name: features[name] for name in columns}))


def test_a_class_is_trained_by_its_name_and_an_unlabelled_row_is_dropped(tokens, tmp_path):
    dataset = labelled(question=["why", "how", "what"], kind=[1, -1, 0], tags=[[0, 1], [], []])
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "a.parquet", tmp_path / "saved"):
        assert answers(tokens(source, answer_columns="kind", dataset_num_proc=2)) == ["cat", "red"]
        assert answers(tokens(source, columns="answer=kind")) == ["cat", "red"]
    assert answers(recipes.encode(dataset, MADE, answer_columns="kind")) == ["cat", "red"]
    both = answers(recipes.encode(dataset, MADE, answer_columns=["kind", "tags"]))
    assert json.loads(both[0]) == {"kind": "cat", "tags": ["red", "cat"]}


def test_a_class_stays_a_number_as_an_index_as_a_verdict_and_for_a_function():
    dataset = labelled(question=["why", "how"], kind=[1, 0], choices=[["one", "two"]] * 2)
    assert answers(recipes.encode(dataset, MADE, columns={"answer": "kind"})) == ["two", "one"]
    rated = recipes.encode(dataset, MADE, "kto", columns={"answer": "choices.0", "label": "kind"})
    assert rated.report["train"]["labels"] == {"desirable": 1, "undesirable": 1}
    numbered = recipes.encode(dataset, MADE, map=lambda row: {"question": "why", "answer": row["kind"] + 1})
    assert answers(numbered) == ["2", "1"]


def test_audio_in_parquet_is_refused_without_being_decoded(train, tmp_path):
    features = Features({"question": Value("string"), "answer": Value("string"), "audio": Audio()})
    table = pa.Table.from_pylist([PLAIN | {"audio": {"bytes": b"RIFF", "path": None}}], features.arrow_schema)
    pq.write_table(table, tmp_path / "a.parquet")
    assert "clips=" in train("sft", status=2, dataset_name=tmp_path / "a.parquet")


@pytest.mark.parametrize("extension", ["csv", "xlsx"])
def test_a_table_without_a_header_keeps_its_first_row(extension, tokens, tmp_path):
    table = pd.DataFrame([["why", "red"], ["text", "cat"]])
    save = table.to_csv if extension == "csv" else table.to_excel
    save(path := tmp_path / f"a.{extension}", header=False, index=False)
    assert answers(tokens(path, column_names=["question", "answer"])) == ["red", "cat"]


@pytest.fixture
def images(tokens, vision_models):
    """The paths of the images of each record."""

    def dump(source, **options):
        records = tokens(source, model_name_or_path=vision_models("qwen2_5_vl"), max_length=None, **options)
        return [[file["path"] for file in record["image_files"]] for record in records]

    return dump


def test_paths_from_windows_and_macos_and_from_another_folder(images, tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café.png") for form in ("NFC", "NFD"))
    first, second = (str(vision.draw(tmp_path / "pictures/a" / name, 0)) for name in ("0.png", decomposed))
    parts = [{"type": "image_url", "value": "a/0.png"}, {"type": "text", "value": "why"}]
    rows = [
        PLAIN | {"image": "a\\0.png"},
        PLAIN | {"image": f"a/{composed}"},
        {"messages": [turn("user", parts), turn("assistant", "red")]},
        {"images": ["a/0.png"], "texts": [{"user": "why", "assistant": "red", "source": "x"}]},
    ]
    assert images(rows, image_dir=tmp_path / "pictures") == [[first], [second], [first], [first]]
    nested = [PLAIN | {"files": {"front": "a/0.png"}}]
    assert images(nested, image_dir=tmp_path / "pictures", columns="images=files.front") == [[first]]


@pytest.mark.parametrize("name", ["../secret.png", "{root}/secret.png", "..\\secret.png", "file://{root}/secret.png"])
def test_a_row_from_the_hub_names_no_image_outside_image_dir(name, tmp_path):
    inside = vision.draw(tmp_path / "pictures/a.png", 0)
    vision.draw(tmp_path / "secret.png", 1)
    finder = ImageFinder(tmp_path, may_fetch=False, image_dir=str(tmp_path / "pictures"))
    assert finder.file("a.png", folder=None)["path"] == str(inside)
    with pytest.raises(BadRow):
        finder.file(name.format(root=tmp_path), folder=None)


@pytest.mark.slow
def test_a_folder_for_each_class_trains_a_classifier(train, vision_models, tmp_path):
    for number, name in enumerate(["train/cat/0.png", "train/cat/1.jpg", "train/dog/0.png", "test/dog/0.png"]):
        vision.draw(tmp_path / "pets" / name, number)
    options = {"prompt_template": "<image>what", "label_column": "label", "max_length": None, "max_steps": 1}
    train("sft", model_name_or_path=vision_models("qwen2_5_vl"), dataset_name=tmp_path / "pets", **options)
    report = tiny.read_json(tmp_path, "run/data_report.json")
    assert (report["train"]["class_labels"], report["eval"]["class_labels"]) == ({"cat": 2, "dog": 1}, {"dog": 1})

    vision.draw(tmp_path / "new/0.png", 5)
    [result] = recipes.generate.run(tmp_path / "run", dataset_name=tmp_path / "new")
    assert result["answer"] in ("cat", "dog") and result["row"].endswith("new/0.png")
