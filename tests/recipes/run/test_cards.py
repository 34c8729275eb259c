"""A model card suits its model's task, its snippets run, and a public repository gets none of the user's text."""

import base64
import json
import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import PeftModel
from PIL import Image

from recipes.run.card_parts import labels_section
from recipes.run.public import SharingPolicy, redact_files
from recipes.run.public_card import PRIVATE_END, redact_card
from recipes.task.record import Task
from recipes.task.writing import write_task

from support import tiny
from support.stand_in_hub import WRITE_TOKEN

LABELS = ["ZQ_label one", "ZQ_label two"]
TOOL = {
    "type": "function",
    "function": {"name": "ZQ_tool", "description": "ZQ_description", "parameters": {"type": "object"}},
}
TEMPLATE_WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}" + tiny.CHATML
PUSH = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": WRITE_TOKEN}


@pytest.fixture
def classifier(tmp_path, monkeypatch):
    """The settings of a classifier in which each of the user's texts and names has a word that starts with ZQ_."""
    monkeypatch.chdir(tmp_path)
    rows = [
        {"ZQ_subject": f"ZQ_row {number}", "ZQ_body": "why", "ZQ_team": LABELS[number % 2], "ZQ_note": "Be brief."}
        for number in range(20)
    ]
    return {
        "dataset_name": tiny.write_rows(tmp_path / "ZQ_file.jsonl", rows),
        "prompt_template": 'ZQ_template "{ZQ_subject}"\n```\n{ZQ_body}',
        "label_column": "ZQ_team",
        "system_prompt": "ZQ_system",
        "use_peft": True,
        "max_steps": 2,
        "max_length": 256,
        "output_dir": "ZQ_output",
    }


def run_snippets(card):
    """Execute each Python block as Markdown delimits it, and return the variables of each."""
    variables = []
    for token in MarkdownIt().parse(card):
        if token.type == "fence" and token.info == "python":
            variables.append({})
            exec(token.content, variables[-1])
    return variables


def leaks(hub, tmp_path):
    """Return the planted words and local paths in all that the hub has received."""
    bodies = [path.encode() + body for path, body in hub.received]
    commits = [json.loads(line) for path, body in hub.received if "/commit/" in path for line in body.splitlines()]
    bodies += [base64.b64decode(line["value"]["content"]) for line in commits if line["key"] == "file"]
    pattern = rb"ZQ_[a-z]{3,}|eval_data\.json|held_out_rows|" + re.escape(str(tmp_path.parent).encode())
    return {found.decode() for body in bodies for found in re.findall(pattern, body)}


@pytest.mark.parametrize("chat_template", ["auto", pytest.param("none", marks=pytest.mark.slow)])
def test_the_cards_of_a_classifier_and_its_merges_ask_it_as_it_was_trained(chat_template, classifier, train, cli):
    train("sft", merge_adapter=True, chat_template=chat_template, **classifier)
    cli("merge", "ZQ_output", output_dir="full")
    accuracy = tiny.read_json("ZQ_output/eval_results.json")["eval_accuracy"]
    assert f"**{accuracy:.1%}** on 4 held-out rows" in Path("ZQ_output/README.md").read_text()

    for folder, title in {"ZQ_output": "ZQ_output", "ZQ_output/merged": "ZQ_output", "full": "full"}.items():
        card = ModelCard.load(Path(folder, "README.md"))
        assert card.text.lstrip().startswith(f"# `{title}`\n")
        assert all(f"`{label}`" in card.text for label in LABELS) and "recipes serve" in card.text
        assert re.search(rf"\| eval_accuracy \|.* {accuracy:.4f} \|", card.text)
        assert "2 + 3" not in card.text and "ZQ_row" not in card.text

        ours, plain = run_snippets(card.text)
        assert ours["name"] == plain["name"] == folder
        assert list(ours["example_row"]) == ["ZQ_subject", "ZQ_body"]
        assert ours["model"].predict([ours["example_row"]])[0]["answer"] in LABELS
        [example] = ours["model"].read_rows(ours["model"]._rows_from_python([ours["example_row"]]))
        assert plain["inputs"]["input_ids"][0].tolist() == example.records[0]["prompt_ids"]

        is_adapter = folder == "ZQ_output"
        assert isinstance(plain["model"], PeftModel) == is_adapter
        assert card.data.library_name == ("peft" if is_adapter else "transformers")
        assert Path(folder, ".recipes/eval_data.json").exists() == is_adapter


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "clm", "reward"])
def test_a_merged_checkpoints_snippets_run(recipe, trained, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("merge", trained(recipe, use_peft=True) / "checkpoint-4", output_dir="full")
    card = Path("full/README.md").read_text()
    assert "peft" not in card and "## Labels" not in card and str(tmp_path.parent) not in card
    assert len(run_snippets(card)) == (1 if recipe == "reward" else 2)


@pytest.mark.slow
def test_the_snippets_of_an_image_classifier_run(vision_models, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (16, 16), "red").save("image.png")
    rows = [{"photo": "image.png", "note": f"why {number}", "kind": LABELS[number % 2]} for number in range(12)]
    task = {"prompt_template": "<image>Note: {note}", "columns": "images=photo", "label_column": "kind"}
    data = tiny.write_rows(tmp_path / "photos.jsonl", rows)
    model = vision_models("idefics3")
    train("sft", model_name_or_path=model, dataset_name=data, use_peft=True, merge_adapter=True, max_steps=1, **task)
    for folder in ("run", "run/merged"):
        ours, plain = run_snippets(Path(folder, "README.md").read_text())
        assert ours["model"].predict([ours["example_row"]])[0]["answer"] in LABELS
        assert "pixel_values" in plain["inputs"] and plain["example_prompt"] == "Note: your note"


def test_a_public_repository_gets_none_of_the_texts_in_recipe_json(tmp_path):
    task = Task(
        columns={"prompt": "ZQ_column"},
        label_column="ZQ_team",
        labels=LABELS,
        tools=[TOOL],
        processor_kwargs={"ZQ_setting": "ZQ_value"},
        end_tokens=["ZQ_end"],
    )
    write_task(tmp_path, task, {})
    files = dict.fromkeys(("recipe.json", "checkpoint-1/recipe.json"), tmp_path / "recipe.json")
    policy = SharingPolicy(is_public=True, shares_private_text=False, shares_system_prompt=False)
    uploads = redact_files(files, tmp_path / "scratch", policy, "me/model")
    assert [b"ZQ_" in path.read_bytes() for path in uploads.values()] == [False, False]


def test_labels_stay_text_and_stay_private_whatever_their_characters():
    labels = ["```", "<script>x</script>", "[a](b)", "a | b", "*c*", "`d", f"e\n{PRIVATE_END}\n# secret", "</details>"]
    section = labels_section(Task(label_column="<b>", labels=labels))
    spans = [span for token in MarkdownIt().parse(section) for span in token.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert {" ".join(label.split()) for label in labels} <= {span.content for span in spans}
    assert redact_card(f"{section}\n\nrest", "me/model", False, False) == "rest"
    assert redact_card(section.removesuffix(PRIVATE_END), "me/model", False, False) == ""


def test_many_labels_are_folded_and_shortened():
    def section(count):
        return labels_section(Task(label_column="team", labels=[f"label{number}" for number in range(count)]))

    assert "<details>" not in section(20) and "<details>" in section(77) and "`label76`" in section(77)
    assert section(1000).count("`label") == 200 and "800 more" in section(1000)
    assert labels_section(Task(labels=["an answer", "another"])) == ""


@pytest.fixture
def with_everything(classifier, models):
    """The classifier, with tools and a renamed column too."""
    Path("ZQ_tools.json").write_text(json.dumps([TOOL]))
    more = {"tools": "ZQ_tools.json", "columns": "system=ZQ_note", "merge_adapter": True}
    return classifier | more | {"model_name_or_path": models(template=TEMPLATE_WITH_TOOLS)}


@pytest.mark.slow
def test_a_public_repository_gets_nothing_of_a_classifiers_task(with_everything, hub, train, cli, tmp_path):
    train("sft", hub_private_repo=False, hub_strategy="all_checkpoints", **with_everything, **PUSH)
    record = tiny.read_json("ZQ_output/recipe.json")
    assert record.keys() >= {"columns", "label_column", "labels", "tools", "end_tokens"}
    cli("merge", "ZQ_output", output_dir="ZQ_merged")
    for folder, repository in {"ZQ_output/merged": "me/merged", "ZQ_merged": "me/full"}.items():
        cli("push", folder, hub_model_id=repository, hub_token=WRITE_TOKEN, hub_private_repo=False)
    assert leaks(hub, tmp_path) == set()

    for repository in ("me/model", "me/merged", "me/full"):
        files = hub.repos[repository]["main"]
        assert b"eval_accuracy" in files["README.md"]
        assert not json.loads(files["recipe.json"]).keys() & {"columns", "tools", "end_tokens", "processor_kwargs"}
    assert len(run_snippets(hub.repos["me/full"]["main"]["README.md"].decode())) == 2

    cli("push", "ZQ_merged", hub_model_id="me/private", hub_token=WRITE_TOKEN)
    assert b"`ZQ_label one`" in hub.repos["me/private"]["main"]["README.md"]
    assert not leaks(hub, tmp_path) & {"ZQ_row", "eval_data.json", "held_out_rows"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"hub_private_repo": False}),
        ({"push_private_text": False}, {}),
        ({"push_system_prompt": False}, {}),
        ({"push_system_prompt": False}, {"system_prompt": "ZQ_system"}),
    ],
    ids=str,
)
def test_a_second_stage_withholds_what_it_inherits(first, second, with_everything, hub, train, cli, tmp_path):
    train("sft", **with_everything | {"columns": None} | first)
    stage = {name: with_everything[name] for name in ("dataset_name", "max_steps", "max_length", "merge_adapter")}
    stage |= {"model_name_or_path": "ZQ_output", "output_dir": "ZQ_second", "hub_strategy": "all_checkpoints"}
    train("sft", **stage, **second, **PUSH)
    is_private = second.get("hub_private_repo", True)
    cli("push", "ZQ_second/merged", hub_model_id="me/merged", hub_token=WRITE_TOKEN, hub_private_repo=is_private)

    card = Path("ZQ_second/README.md").read_text()
    assert all(word in card for word in ("ZQ_system", "ZQ_template", "ZQ_label"))
    if "push_system_prompt" in first:
        assert "ZQ_system" not in leaks(hub, tmp_path) and "ZQ_label" in leaks(hub, tmp_path)
    else:
        assert leaks(hub, tmp_path) == set()


@pytest.mark.slow
def test_a_second_stages_command_reproduces_it_with_the_inherited_tools(with_everything, train, cli):
    train("sft", **with_everything | {"system_prompt": None, "columns": None, "merge_adapter": None})
    train("sft", model_name_or_path="ZQ_output", dataset_name="ZQ_file.jsonl", max_length=256, output_dir="second")
    [command] = [token for token in MarkdownIt().parse(Path("second/README.md").read_text()) if token.info == "bash"]
    cli(*shlex.split(command.content.replace("\\\n", ""))[1:], output_dir="again")
    tiny.assert_same_weights("second", "again")
    assert tiny.read_json("again/recipe.json")["tools"] == [TOOL]
