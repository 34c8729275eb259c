"""A folder that an earlier release wrote gets its task when it is read."""

from pathlib import Path

import pytest

import recipes
from trainers import Refusal

from support import tiny

RUN = "finished/sft-classifier"


@pytest.fixture
def release():
    return "f59108e-features"


def test_its_classifier_is_one_and_its_folder_is_not_changed(stored):
    before = Path(RUN, "recipe.json").read_bytes()
    model = recipes.load(RUN)
    assert (model.task.label_column, model.labels) == ("Category", ("bird", "cat", "dog"))
    [expected] = recipes.generate.run(RUN, dataset_name=[{"Body": "why"}], choices=["bird", "cat", "dog"])
    [result] = model.predict(["why"])
    assert (result["answer"], result["probability"]) == (expected["answer"], pytest.approx(expected["probability"]))
    assert Path(RUN, "recipe.json").read_bytes() == before
    assert not recipes.load("finished/sft-chats").labels


def test_its_columns_come_from_its_settings(stored):
    settings = Path("finished/sft-images/run.yaml")
    settings.write_text(settings.read_text() + "columns:\n  images: photo\n")
    assert recipes.load("finished/sft-images").task.columns == {"images": "photo"}


def test_it_is_evaluated_on_the_rows_that_it_held_out(stored):
    evaluation = recipes.evaluate.run(RUN, label_column="")
    assert list(evaluation["models"]) == ["me/base", RUN] and evaluation["rows_left_out"] == 0
    perplexity = evaluation["models"][RUN]["metrics"]["perplexity"]["value"]
    assert perplexity == pytest.approx(tiny.read_json(RUN, "eval_results.json")["eval_perplexity"], rel=1e-4)

    with open("data/tickets.csv", "a") as file:
        file.writelines(f"new {number},cat\n" for number in range(20))
    with pytest.raises(Refusal, match=r"tickets\.csv"):
        recipes.evaluate.run(RUN)


def test_a_new_stage_inherits_its_task(stored):
    rows = [{"Body": word, "Category": "fish"} for word in tiny.WORDS]
    recipes.sft.run(RUN, dataset_name=rows, max_steps=1, bf16=False, output_dir="next")
    task = recipes.load("next").task
    assert (task.labels, task.system_prompt) == (["bird", "cat", "dog", "fish"], "one two")
