"""Each command in the docs and each example config parses, and the docs' rows and recipe work."""

import importlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml

from recipes import sft
from recipes.config.commands import COMMANDS, RECIPES
from recipes.config.flags import parse_flags
from recipes.config.spellings import SPELLINGS
from recipes.core.resolve import resolve_settings
from recipes.inference.answers import Answer
from recipes.launch import launch_files
from recipes.run import run
from recipes.scoring.matching import is_exact_match
from recipes.scoring.scorers import Scoring
from recipes.tools.export import servers

from support import tiny, vision
from support.http_serving import served_by_command
from support.serving import needs, save_servable

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Nothing in this repository says what their arguments may be.
OTHER_PROGRAMS = "echo hf source tensorboard git llama-server ollama curl transformers vllm export".split()


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def commands_on(*pages):
    return [words for page in pages for block in blocks("bash", PAGES[page]) for words in commands(block)]


def our_command(words):
    """Its name and flags, from `recipes sft ...` or from a launcher's `-m recipes.sft ...`."""
    for index, word in enumerate(words):
        if word == "recipes":
            return words[index + 1 :]
        if word.startswith("recipes."):
            return [word.removeprefix("recipes."), *words[index + 1 :]]
    return [None]


def extras(words):
    return {extra for names in re.findall(r"\.\[(.*?)\]", " ".join(words)) for extra in names.split(",")}


def is_checkable(words):
    if "lm-eval" in " ".join(words):
        return False
    return bool(extras(words)) if words[0] == "pip" else words[0] not in OTHER_PROGRAMS


def table_rows(page, header):
    """The cells of the table whose first line starts so."""
    lines = PAGES[page][PAGES[page].index(header) :].partition("\n\n")[0].splitlines()
    return [line.strip("| ").split(" | ") for line in lines[2:]]


@pytest.mark.parametrize("words", list(filter(is_checkable, commands_on(*PAGES))), ids=" ".join)
def test_commands_parse(words, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("SERVE_KEY", "a key")  # The guide to serve exports this.
    scripts = (word for word in words if re.fullmatch(r"(benchmarks|docs|examples)/\w+\.py", word))
    script = None if words[0] == "recipes" else next(scripts, None)
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[0] == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert extras(words) <= project["optional-dependencies"].keys()
    elif script:
        flags = {word for word in words[words.index(script) :] if word.startswith("--")}
        assert flags <= set(re.findall(r'add_argument\(\s*"(--\w+)"', (ROOT / script).read_text()))
    elif words[0] == "bash":
        assert Path(words[1]).name in launch_files()
    elif words[0] == "sbatch":
        assert {Path(word).name for word in words[3:5]} <= launch_files().keys()
    else:
        name, *flags = our_command(words)
        assert name in COMMANDS
        module = importlib.import_module(f"recipes.{name}")
        if name in RECIPES:
            # A classifier's defaults look at the data, and some commands' data isn't in the repository.
            monkeypatch.setattr("recipes.features.classifier._default_eval_fraction", lambda _: 0.1)
            resolve_settings(module.RECIPE, parse_flags(module.RECIPE.dataclasses, flags, "") | {"dry_run": True})
        elif name in ("audit", "sweep"):
            recorder = Mock()
            monkeypatch.setattr(
                {"audit": "recipes.audit.run", "sweep": "recipes.sweeps.sweeping.sweep"}[name], recorder
            )
            monkeypatch.setattr("recipes.config.command.refuse_missing_data_files", Mock())
            module.main(flags)
            assert recorder.called
        else:
            assert module.COMMAND.parse(flags)


@pytest.mark.parametrize("page", GUIDES)
def test_each_guide_opens_with_a_command(page):
    title, lead, language = re.match(r"(.*)\n((?s:.*?))```(\w*)", PAGES[page]).groups()
    assert title.startswith("# ")
    assert language == ("python" if page.endswith("/own-trainer.md") else "bash")
    assert not re.search(r"[.:!?]\s+\S|\n\n|^#", lead.strip()), "at most one sentence comes before it"


def opening(page):
    return [words for block in blocks("bash", PAGES[page])[:1] for words in commands(block)]


def opens_with_training(page):
    return not page.endswith("/own-trainer.md") and any(our_command(words)[0] in RECIPES for words in opening(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(opens_with_training, GUIDES)))
def test_an_opening_command_needs_only_the_clone(page, cli, models, vision_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for words in opening(page):
        if words[0] == "echo":
            _, row, redirection, file = words
            with open(file, {">": "w", ">>": "a"}[redirection]) as rows:
                print(row, file=rows)
        elif words[0] == "python":
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(words[1], run_name="__main__")
        else:
            flags = [models(max_position_embeddings=2048) if word == MODEL else word for word in our_command(words)]
            flags = [vision_models("idefics3") if "SmolVLM" in word else word for word in flags]
            cli(*flags, dry_run=True, dump_tokens="tokens.jsonl")
    assert tiny.read_rows(tmp_path / "tokens.jsonl")


def test_the_opening_evaluation_measures_twenty_tickets(cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    (words,) = opening("docs/guides/evaluate.md")
    assert "exact_match" in cli(*(models() if word == MODEL else word for word in our_command(words)))
    assert len(tiny.read_rows(tmp_path / "outputs/evaluation/evaluation_rows.jsonl")) == 20


def test_the_settings_page_is_what_its_script_writes():
    written = runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"]()
    assert PAGES["docs/reference/settings.md"] == written, "run python docs/make_settings.py"


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_a_guide_and_its_rows_in_the_tables(name):
    assert name in [our_command(words)[0] for words in commands_on(*GUIDES)]
    assert any(
        name in row[0].split(", ") for row in table_rows("docs/reference/chat-templates.md", "| recipe | beyond")
    )
    documented = {
        metric
        for metrics, recipes, _ in table_rows("docs/reference/metrics.md", "| metric | recipes |")
        if name in re.findall(r"\w+", recipes)
        for metric in re.findall(r"`eval_([\w/]+)`", metrics)
    }
    reported = {metric.name for metric in importlib.import_module(f"recipes.{name}").RECIPE.metrics}
    assert documented and documented <= reported


def test_the_examples_of_exact_match_score_as_shown():
    for answer, reference, score, _ in table_rows("docs/reference/metrics.md", "| answer | reference |"):
        assert is_exact_match(answer.strip("`"), reference.strip("`")) == int(score), answer


@pytest.mark.parametrize("path", sorted((ROOT / "launch/examples").iterdir()), ids=lambda path: path.name)
def test_example_configs_parse(path):
    values = yaml.safe_load(path.read_text())
    settings = resolve_settings(
        importlib.import_module(f"recipes.{values['recipe']}").RECIPE, {"config": path, "dry_run": True}
    )
    assert settings.training.output_dir == values["output_dir"]
    assert ("7b" in path.name) == ("Not run" in path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("line", "".join(blocks("json", PAGES["docs/reference/row-shapes.md"])).splitlines())
def test_each_documented_shape_trains(line, tokens):
    recipe = "dpo" if "rejected" in line else "kto" if '"label"' in line else "sft"
    assert len(tokens([json.loads(line)], recipe, max_length=512)) == 1


@pytest.mark.slow
@needs("ollama")
def test_the_walkthrough_runs_on_a_tiny_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("llama.cpp").symlink_to(os.environ["LLAMA_CPP"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Subject: Parcel lost\n"))
    base = str(save_servable(tmp_path / "base", "qwen2_5"))
    steps = [[base if word == MODEL else word for word in words] for words in commands_on("docs/guides/walkthrough.md")]
    printed = [cli(*words[1:]) for words in steps if words[0] == "recipes" and words[1] != "serve"]
    assert "<|im_end|>]]" in printed[0]
    assert "F1" in printed[2] and "prompt tokens   the same on 4" in printed[4]

    rows_request, ollama_request = (json.loads(words[-1]) for words in steps if words[0] == "curl")
    [served_models] = (words[2:] for words in steps if words[:2] == ["recipes", "serve"])
    with served_by_command(*served_models) as server:
        [result] = server.predict(rows_request["rows"])
    assert result["answer"] in ("account", "billing", "bug", "feature", "shipping")

    with servers.ollama("ollama", Path(steps[-2][-1]).resolve(), []) as client:
        answer = client.ask(ollama_request["messages"], 12).answer
    prompt = ollama_request["messages"][0]["content"]
    assert answer == cli("generate", "outputs/tickets", prompt=prompt, label_column="", max_new_tokens=12)[:-1]


@pytest.mark.slow
@needs("ollama")
def test_the_tools_guide_runs_on_a_tiny_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr(sys, "stdin", io.StringIO("How heavy is the lamp?\n"))
    base = str(save_servable(tmp_path / "base", "smollm2"))
    making, *steps = (
        [base if word == MODEL else word for word in words] for words in commands_on("docs/guides/tools.md")
    )
    monkeypatch.setattr(sys, "argv", making[1:])
    runpy.run_path(making[1], run_name="__main__")
    shorter = {"sft": {"max_steps": 2}, "grpo": {"max_steps": 1}, "generate": {"max_new_tokens": 4}}
    shorter["chat"] = shorter["generate"]
    few_rows = {name: {"max_eval_samples": 2} for name in ("sft", "grpo", "evaluate")}
    printed = [cli(*words[1:], **shorter.get(words[1], {}), **few_rows.get(words[1], {})) for words in steps]
    assert "tool_call_match/wrong_tool" in printed[1] and "tools/call_frequency" in printed[5]
    assert "the same prompt tokens on 3 of 3" in printed[6]
    Path("till.py").write_text(blocks("python", PAGES["docs/guides/tools.md"])[0])
    options = {"dataset_name": "data/shop/questions", "environment": "till.py:Till", "output_dir": "till"}
    assert "Add to the total." in cli("grpo", "outputs/tools", dry_run=True, dump_tokens="a", **options)


@pytest.mark.slow
def test_the_images_guide_runs_on_a_tiny_model(cli, tokens, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, page = str(vision.save_model(tmp_path / "base", "idefics3")), "docs/guides/images.md"
    making, *steps = ([base if "SmolVLM" in word else word for word in words] for words in commands_on(page))
    monkeypatch.setattr(sys, "argv", [*making[1:], "4"])
    runpy.run_path(str(ROOT / making[1]), run_name="__main__")
    printed = [cli(*words[1:], **{"max_new_tokens": 2} if words[1] == "generate" else {}) for words in steps]
    assert "images   4 in 4 rows" in printed[0] and "field_accuracy/total" in printed[1]
    for seed, name in enumerate(("img/0.png", "a.jpg", "b.jpg")):
        vision.draw(tmp_path / name, seed)
    rows = list(map(json.loads, blocks("json", PAGES[page])[0].splitlines()))
    assert [len(one["image_files"]) for one in tokens(rows, model_name_or_path=base, max_length=None)] == [1, 2]


def test_the_documented_scorer_works(settings, monkeypatch):
    by_metric = Scoring.by_metric

    def with_one_wrong_answer(scoring, _, state):  # a tiny model gets none right
        right = [f"This is for {question.reference.title()}." for question in scoring.questions]
        return by_metric(scoring, [Answer.from_text(text) for text in ("No idea.", *right[1:])], state)

    monkeypatch.setattr(Scoring, "by_metric", with_one_wrong_answer)
    exec(blocks("python", PAGES["docs/reference/metrics.md"])[0], namespace := {})
    options = {"prompt_template": "{Body}", "answer_columns": "Category", "eval_rows": 4, "max_new_tokens": 1}
    values = settings("sft", dataset_name=ROOT / "examples/tickets.csv", metrics=namespace["names_the_team"], **options)
    assert run(sft.RECIPE, values, do_train=False)["eval_names_the_team"] == 0.75


def test_the_memory_table_is_the_estimates():
    assert runpy.run_path(str(ROOT / "benchmarks/memory.py"))["table"]() in PAGES["docs/guides/several-gpus.md"]


def test_every_older_spelling_is_documented():
    assert [name for name in SPELLINGS if f"`{name}`" not in PAGES["docs/reference/spellings.md"]] == []


def test_the_readmes_script_takes_the_same_steps_with_the_line(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "pairs.jsonl", tiny.rows("dpo", 8))
    (script,) = blocks("python", PAGES["README.md"].replace(MODEL, models()))
    with_line, without = {}, {}
    for text, namespace in ((script, with_line), (script.replace("speed_up(trainer)", ""), without)):
        torch.manual_seed(0)
        exec(text, namespace)
    assert with_line["trainer"].compact and not hasattr(without["trainer"], "compact")
    losses = [one["trainer"].state.log_history[-1]["train_loss"] for one in (with_line, without)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "qwen3_moe"])
def test_the_guides_script_resumes_from_its_verified_checkpoint(kind, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    (script,) = blocks("python", PAGES["docs/guides/own-trainer.md"].replace(MODEL, models(kind)))
    exec(script, {})
    whole = tiny.weights(Path("outputs/own/checkpoint-4"))
    Path("outputs/own/checkpoint-4/optimizer.pt").write_bytes(b"cut short")
    namespace = {}
    exec(script, namespace)
    if kind == "llama":
        assert namespace["trainer"].compact
    torch.testing.assert_close(tiny.weights(Path("outputs/own/checkpoint-4")), whole, rtol=0, atol=0)
    assert Path("outputs/own/checkpoint-4/optimizer.pt").read_bytes() != b"cut short"


def test_the_documented_recipe_on_a_stock_trainer_equals_dpo_with_that_loss(settings, train, tmp_path):
    namespace = {"__name__": "mine"}
    exec(blocks("python", PAGES["docs/architecture.md"])[0], namespace)
    run(namespace["RECIPE"], settings("dpo", optim="sgd", output_dir=tmp_path / "ipo"))
    train("dpo", optim="sgd", loss_type="ipo")
    tiny.assert_same_weights(tmp_path / "ipo", tmp_path / "run", 1e-5)


@pytest.mark.slow
def test_the_documented_variant_trains(settings, tmp_path):
    namespace = {"__name__": "mine"}
    exec(blocks("python", PAGES["docs/architecture.md"])[1], namespace)
    plain, curious = (
        run(namespace["RECIPE"], settings("sft", entropy_bonus=bonus, output_dir=tmp_path / str(bonus)))
        for bonus in (0, 5)
    )
    assert curious["eval_entropy"] > plain["eval_entropy"]
    assert "python curious.py" in (tmp_path / "5/README.md").read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    missing = []
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            missing.append(f"{target}#{anchor}")
    named = re.findall(r"`((?:recipes|trainers|callbacks|launch)/[\w./]*)`", PAGES[page])
    missing += [path for path in named if not (ROOT / path).exists()]
    assert not missing, " ".join(missing)
