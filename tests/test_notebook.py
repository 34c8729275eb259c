"""examples/quickstart.ipynb, and the Python functions that it introduces."""

import json
import os
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import recipes

from support import tiny

ROOT = Path(__file__).parent.parent
NOTEBOOK = ROOT / "examples/quickstart.ipynb"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_notebook_is_valid_and_has_no_stored_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_the_notebook_runs_from_a_dataframe_to_predictions(hub, models, tmp_path, monkeypatch):
    hub.repos[MODEL] = {"main": {path.name: path.read_bytes() for path in Path(models()).iterdir()}}
    shutil.copy(ROOT / "examples/tickets.csv", tmp_path)
    # The kernel must be this Python, with this checkout. Its own hub cache keeps the tiny model from other tests.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(predictions.to_json(orient='records'))"))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    # Trainer's own display for notebooks, an HTML bar, would repeat the run's progress.
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not any("<progress" in output.get("data", {}).get("text/html", "") for output in outputs)

    predictions = json.loads(notebook.cells[-1].outputs[0].text)
    labels = tiny.read_json(tmp_path, "outputs/tickets-notebook/recipe.json")["labels"]
    assert "billing" in labels
    assert [row["Subject"] for row in predictions] == ["Charged twice", "Locked out", "Hello"]
    for row in predictions:
        assert 1 / len(labels) <= row["probability"] <= 1
        is_sure = row["probability"] >= 0.6
        assert (row["answer"] in labels) == is_sure
        assert (row["unsure_label"] in labels) != is_sure


@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_each_recipes_module_has_a_run_that_takes_the_model_first(recipe, settings, tmp_path):
    values = settings(recipe, dry_run=True)
    model = values.pop("model_name_or_path")
    plan = getattr(recipes, recipe).run(model, **values)
    assert plan["steps"] == 4 and plan["settings"]["model_name_or_path"] == model
    assert not (tmp_path / "run").exists()
