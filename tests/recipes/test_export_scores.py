"""An export's task and scores, and an export behind the real llama-server."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
from openai import BadRequestError, NotFoundError, OpenAI

import recipes
from recipes.inference.client.connection import RequestFailure
from recipes.inference.client.endpoint import Endpoint
from recipes.inference.served import ServedModel
from recipes.task.record import Task
from recipes.tools.export import programs, scores, servers
from recipes.tools.export.files import ExportedFiles

from support import tiny
from support.serving import needs, save_servable

LABEL_BY_WORD = {"cat": 'a "b"', "dog": "c\\n d", "owl": "é日本"}
TEMPLATE = "ticket {Body}"
# This stands in for llama.cpp's converter, and writes an empty file.
EMPTY_CONVERTER = 'import sys; open(sys.argv[sys.argv.index("--outfile") + 1], "w").close()'


def write_tickets(path):
    """Write 90 rows, in which the last word of the text gives away the label."""
    return tiny.write_rows(
        path,
        [
            {"Body": f"secret {first}{second} {word}", "Kind": label}
            for first in "abcde"
            for second in "uvwxyz"
            for word, label in LABEL_BY_WORD.items()
        ],
    )


@pytest.fixture
def classifier(train, tmp_path):
    """Return a function that trains a tiny classifier with 27 held-out rows, and returns the run."""

    def run(family="qwen2_5", **options):
        options = {
            "model_name_or_path": save_servable(tmp_path / "base", family),
            "dataset_name": write_tickets(tmp_path / "tickets.jsonl"),
            "prompt_template": TEMPLATE,
            "label_column": "Kind",
            "system_prompt": "sort",
            "eval_fraction": 0.3,
            "max_steps": 150,
            "learning_rate": 3e-3,
            "eval_strategy": "no",
            "save_strategy": "no",
        } | options
        train("sft", **options)
        return tmp_path / "run"

    return run


@pytest.fixture
def without_llama_cpp(tmp_path):
    """Return the options for an export with a converter that writes an empty file."""
    (tmp_path / programs.CONVERTER).write_text(EMPTY_CONVERTER)
    (tmp_path / "gguf-py/gguf/scripts").mkdir(parents=True)
    (tmp_path / "gguf-py/gguf/scripts/gguf_set_metadata.py").write_text("")
    return {"llama_cpp": tmp_path, "check": False, "output_dir": tmp_path / "out"}


@contextmanager
def recipes_serve(folder, base_url, *flags):
    """Run `recipes serve` in front of a server during the block, and yield its address."""
    command = [sys.executable, "-m", "recipes", "serve", folder, "--base_url", base_url, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stdout if line.startswith("Serving"))
            yield re.search(r"http://[\d.]+:\d+", announcement)[0]
        finally:
            process.terminate()


def value(entry, metric):
    return entry["metrics"][metric]["value"]


# The task.


def test_an_export_gets_the_task_with_its_own_system_prompt_and_no_path(classifier, without_llama_cpp, cli, tmp_path):
    run = classifier(use_peft=True, max_steps=1)
    for given, built_in in ((None, "sort"), ("other", "other"), ("", None)):
        flags = [] if given is None else ["--system_prompt", given]
        printed = cli("export", run, *flags, **without_llama_cpp)
        task = Task.from_file(tmp_path / "out/recipe.json")
        assert (task.system_prompt, task.prompt_template) == (built_in, TEMPLATE)
        assert task.is_classifier and task.labels == sorted(LABEL_BY_WORD.values())
    assert f"recipes serve {tmp_path / 'out'} --base_url" in printed
    assert set(os.listdir(tmp_path / "out")) == {"run-f16.gguf", "recipe.json", ".recipes"}
    assert not (tmp_path / "out/.recipes/eval_data.json").exists()


def test_an_export_does_not_name_the_reference_model(trained, models, without_llama_cpp, cli, tmp_path):
    run = trained("dpo")
    assert str(models()) in (run / "recipe.json").read_text()
    assert "recipes serve" not in cli("export", run, **without_llama_cpp)
    assert str(models()) not in (tmp_path / "out/recipe.json").read_text()


def test_an_export_into_the_run_folder_leaves_the_runs_task(trained, without_llama_cpp, cli):
    run = trained("sft", use_peft=True)
    before = (run / "recipe.json").read_text()
    assert "--output_dir" in cli("export", run, system_prompt="other", **without_llama_cpp | {"output_dir": run})
    assert (run / "recipe.json").read_text() == before and (run / "run-f16.gguf").exists()


# When there are no scores.


@pytest.mark.parametrize(
    ("fault", "named"),
    [("no rows", "--eval_fraction"), ("gone", "gone"), ("changed", "changed"), ("no server", "llama-server")],
)
def test_a_model_that_cannot_be_scored_is_exported(
    fault, named, classifier, without_llama_cpp, cli, tmp_path, monkeypatch
):
    without_rows = {"eval_fraction": None, "label_column": None, "answer_columns": "Kind"}
    run = classifier(max_steps=1, **without_rows if fault == "no rows" else {})
    if fault == "gone":
        (tmp_path / "tickets.jsonl").unlink()
    if fault == "changed":
        tiny.write_rows(tmp_path / "tickets.jsonl", tiny.read_rows(tmp_path / "tickets.jsonl")[1:])
    monkeypatch.setenv("PATH", "")
    [line] = re.findall(".*without scores.*", cli("export", run, score=True, **without_llama_cpp))
    assert named in line and (tmp_path / "out/run-f16.gguf").exists()


def test_a_failure_in_scoring_keeps_the_export(classifier, without_llama_cpp, cli, tmp_path, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    run = classifier(max_steps=1)
    monkeypatch.setattr(programs.LlamaCpp, "program", lambda _, name: name)
    with monkeypatch.context() as earlier_export:
        earlier_export.setattr(scores.ExportScorer, "score", lambda *_, **__: {})
        cli("export", run, score=True, **without_llama_cpp)
    assert (tmp_path / "out/run-f16.scores.json").exists()

    monkeypatch.setattr(scores, "llama_server_url", run_out_of_memory)
    printed = cli("export", run, score=True, **without_llama_cpp)
    assert "MemoryError" in printed and "llama-server --model" in printed
    assert set(os.listdir(tmp_path / "out")) == {"run-f16.gguf", "recipe.json", ".recipes"}


def test_a_row_that_the_server_fails_on_is_left_out(classifier, without_llama_cpp, cli, tmp_path, monkeypatch):
    def fail_on_cats(_, request):
        if request.fields["messages"][-1]["content"].endswith("cat"):
            raise RequestFailure("HTTP 500", "Lower --max_concurrency.")
        return {"message": {"content": LABEL_BY_WORD["dog"]}, "finish_reason": "stop"}

    run = classifier(max_steps=1)
    monkeypatch.setattr(programs.LlamaCpp, "program", lambda _, name: name)
    monkeypatch.setattr(scores, "llama_server_url", lambda *_: nullcontext("http://127.0.0.1:0"))
    monkeypatch.setattr(Endpoint, "ask_once", fail_on_cats)
    printed = cli("export", run, score=True, **without_llama_cpp)
    assert "HTTP 500" in printed
    assert "--max_concurrency" not in printed  # `export` has no such flag.
    exported = tiny.read_json(tmp_path, "out/run-f16.scores.json")["models"]["run-f16.gguf"]
    assert 0 < exported["answers_missing"] == 27 - exported["prompts"]


def test_wrong_metrics_are_refused_before_any_work(classifier, without_llama_cpp, cli, tmp_path, monkeypatch):
    run = classifier(max_steps=1)
    monkeypatch.setattr(programs.LlamaCpp, "program", lambda _, name: name)
    assert "--score" in cli("export", run, metrics="exact_match", status=2, **without_llama_cpp)
    for scorer in ("judge", "field_accuracy"):
        assert scorer in cli("export", run, metrics=scorer, score=True, status=2, **without_llama_cpp)
    assert not (tmp_path / "out").exists()


# In llama-server.


@pytest.mark.slow
@needs("llama-server")
@pytest.mark.parametrize("family", ["qwen2_5", None])
def test_a_classifier_is_scored_before_and_after_quantizing(family, classifier, cli, tmp_path, monkeypatch):
    run = classifier(family)
    evaluated = recipes.evaluate.run(model_name_or_path=[run], output_dir=tmp_path / "evaluation")["models"][str(run)]
    with monkeypatch.context() as with_proxy:
        # Nothing listens there, and the rows must not be sent there.
        with_proxy.setenv("http_proxy", f"http://127.0.0.1:{programs.free_port()}")
        with_proxy.setenv("no_proxy", "")
        printed = cli("export", run, quantization="q8_0", max_new_tokens=2, output_dir=tmp_path / "out")

    models = tiny.read_json(tmp_path, "out/run-q8_0.scores.json")["models"]
    original, unquantized, quantized = models.values()
    assert list(models) == ["original", "run-f16.gguf", "run-q8_0.gguf"] and all(name in printed for name in models)
    assert original["metrics"] == evaluated["metrics"] and value(original, "accuracy") > 0.9
    assert original["prompts"] == quantized["prompts"] == 27
    assert value(unquantized, "same_answer") == 1
    for difference in ("difference_from_first", "difference_from_unquantized"):
        assert quantized[difference]["accuracy"]["low"] < 0 < quantized[difference]["accuracy"]["high"]

    for path in (tmp_path / "out").rglob("*"):
        if path.is_file():
            assert b"secret" not in path.read_bytes()
    assert str(tmp_path) not in (tmp_path / "out/run-q8_0.scores.json").read_text()


@pytest.mark.slow
@needs("llama-server")
def test_a_damaged_quantization_shows_in_the_scores(classifier, cli, tmp_path, monkeypatch):
    run = classifier()
    cli("export", tmp_path / "base", check=False, output_dir=tmp_path / "untrained")

    def put_untrained_model_in_place_of_quantized(command, folder, **environment):
        if "llama-quantize" in str(command[0]):
            command = [command[0], tmp_path / "untrained/base-f16.gguf", *command[2:]]
        programs.run_program(command, folder, **environment)

    monkeypatch.setattr("recipes.tools.export.conversion.run_program", put_untrained_model_in_place_of_quantized)
    cli("export", run, quantization="q8_0", check=False, score=True, output_dir=tmp_path / "out")
    _, unquantized, quantized = tiny.read_json(tmp_path, "out/run-q8_0.scores.json")["models"].values()
    assert unquantized["difference_from_first"]["accuracy"]["value"] == 0
    assert quantized["difference_from_unquantized"]["accuracy"]["high"] < 0
    assert quantized["answers_changed_by_quantizing"] > 9


@pytest.mark.slow
@needs("llama-server")
def test_free_text_is_scored_by_the_runs_built_in_metrics_or_the_given_ones(classifier, cli, tmp_path):
    run = classifier(label_column=None, answer_columns="Kind", metrics=["json_valid", "support.tiny.letters"])
    options = {"check": False, "score": True, "max_eval_samples": 5, "output_dir": tmp_path / "out"}

    assert "support.tiny.letters" in cli("export", run, format="ollama", **options)
    exported = tiny.read_json(tmp_path, "out/run-f16.scores.json")["models"]["run-f16.gguf"]
    assert exported["prompts"] == 5 and value(exported, "same_answer") == value(exported, "same_start") == 1
    assert "json_valid" in exported["metrics"] and "letters" not in exported["metrics"]

    cli("export", run, metrics=["exact_match", "support.tiny.letters"], **options)
    exported = tiny.read_json(tmp_path, "out/run-f16.scores.json")["models"]["run-f16.gguf"]
    assert value(exported, "exact_match") == 1 and exported["difference_from_first"]["letters"]["value"] == 0


@pytest.mark.slow
@needs("llama-server")
@pytest.mark.parametrize("recipe", ["dpo", "kto", "grpo"])
def test_the_rows_of_other_recipes_are_scored(recipe, train, cli, tmp_path):
    # An untrained model writes invalid UTF-8, on which llama-server fails.
    first_stage = {"max_steps": 12, "learning_rate": 1e-2, "max_length": None, "output_dir": tmp_path / "first"}
    train("sft", model_name_or_path=save_servable(tmp_path / "base", "qwen2_5"), **first_stage)
    train(recipe, model_name_or_path=tmp_path / "first", max_steps=1, max_length=None)
    options = {"check": False, "score": True, "eval_max_new_tokens": 1, "output_dir": tmp_path / "out"}
    printed = cli("export", tmp_path / "run", **options)
    assert "same_answer" in printed, printed


@pytest.mark.slow
@needs("llama-server")
def test_a_classifier_behind_llama_server_is_asked_as_it_was_trained(classifier, cli, tmp_path, monkeypatch):
    run = classifier()
    out = tmp_path / "out"
    cli("export", run, check=False, output_dir=out)
    rows = [{"Body": f"secret au {word}"} for word in LABEL_BY_WORD]
    labels = list(LABEL_BY_WORD.values())
    assert [result["answer"] for result in recipes.load(run).predict(rows)] == labels

    sent = []
    send = ServedModel._send

    def record_and_send(model, requests, *others):
        sent.extend(request.body()["messages"] for request in requests)
        return send(model, requests, *others)

    monkeypatch.setattr(ServedModel, "_send", record_and_send)
    with servers.llama_server_url("llama-server", ExportedFiles(out / "run-f16.gguf"), tmp_path) as base_url:
        options = {"base_url": base_url, "output_dir": tmp_path / "evaluation"}
        for name, choices in ((out, {}), ("run-f16.gguf", {"choices": labels})):
            sent.clear()
            evaluation = recipes.evaluate.run(model_name_or_path=[run, name], **options, **choices)
            local, served = (
                [row["answer"] for row in evaluation["rows"] if row["model"] == str(model)] for model in (run, name)
            )
            assert served == local and set(served) == set(labels) and len(sent) == 27
            for system, user in sent:
                assert system["content"] == "sort" and re.fullmatch(r"ticket secret \w\w \w+", user["content"])

        assert [result["answer"] for result in recipes.load(out, base_url=base_url).predict(rows)] == labels
        # The model has never written these, so only the grammar can produce them.
        for label in ('"q" \\', "\\x41 [a-z]* | #", "ü 😀"):
            model = recipes.load(out, base_url=base_url, choices=[f"{label}1", f"{label}2"])
            assert model.predict(rows[:1])[0]["answer"][:-1] == label

        with recipes_serve(out, base_url) as url:
            front = programs.Server(url, tmp_path / "llama-server.log")
            results = front.request("/predict", {"rows": rows})["results"]
            assert [(result["answer"], result["probability"]) for result in results] == [(one, None) for one in labels]
            client = OpenAI(base_url=f"{url}/v1", api_key="none")
            for row, label in zip(rows, labels, strict=True):
                completion = client.chat.completions.create(model="out", messages=[tiny.turn("user", row["Body"])])
                message = completion.choices[0].message
                assert (message.content, message.probability) == (label, None)


@pytest.mark.slow
@needs("llama-server")
def test_recipes_serve_streams_from_llama_server_and_checks_requests_first(classifier, cli, tmp_path):
    run = classifier(label_column=None, answer_columns="Kind")
    out = tmp_path / "out"
    assert "recipes serve" in cli("export", run, check=False, output_dir=out)
    chat = [tiny.turn("user", "secret au cat")]

    def requests_at_llama_server():
        return (tmp_path / "llama-server.log").read_text().count("launch_slot")

    with (
        servers.llama_server_url("llama-server", ExportedFiles(out / "run-f16.gguf"), tmp_path) as base_url,
        recipes_serve(out, base_url, "--max_tokens_limit", "300") as url,
    ):
        create = OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
        with pytest.raises(NotFoundError):  # llama-server itself answers to any name.
            create(model="other", messages=chat)
        with pytest.raises(BadRequestError):
            create(model="out", messages=chat, max_tokens=301)
        with pytest.raises(BadRequestError):
            image = {"type": "image_url", "image_url": {"url": f"{url}/health"}}
            create(model="out", messages=[tiny.turn("user", [image])])
        assert requests_at_llama_server() == 0

        chunks = create(model="out", messages=chat, temperature=0, stream=True)
        pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
        assert len(pieces) > 1 and "".join(pieces) == LABEL_BY_WORD["cat"]
        assert requests_at_llama_server() == 1
