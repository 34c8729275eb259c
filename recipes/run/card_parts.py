"""The parts of a model card that follow from the model's task alone: its labels, and the snippets that use it.

A run's card and a merged model's card both have them. The user's text in them must stay text, whatever its characters,
and must stand only where `public_card.py` looks for it.
"""

import json
import re
from pathlib import Path
from typing import Any

from jinja2 import Template

from recipes.config.model_arguments import ModelArguments
from recipes.data.rows.compose import PROMPT_COLUMN, Composer
from recipes.data.types import IMAGE_PLACEHOLDER
from recipes.run.public_card import PRIVATE_END, PRIVATE_START
from recipes.task.record import Task
from trainers.models.heads import SCORE_HEAD, Head
from trainers.models.source import ModelSource

_USAGE_TEMPLATE = Path(__file__).with_name("card_usage.md")
_MOST_LABELS_UNFOLDED = 20
_MOST_LABELS_LISTED = 200


def labels_section(task: Task) -> str:
    """Return the section that lists a classifier's labels, marked as private. Return "" for any other model."""
    if not task.is_classifier:
        return ""
    labels = task.labels or []
    listing = ", ".join(inline_code(label) for label in labels[:_MOST_LABELS_LISTED])
    if len(labels) > _MOST_LABELS_LISTED:
        listing += f", and {len(labels) - _MOST_LABELS_LISTED:,} more, which are in `recipe.json`"

    # Words come first on the line, because a label's own backticks could otherwise open a code block there.
    listing = f"Its labels are {listing}."
    if len(labels) > _MOST_LABELS_UNFOLDED:
        listing = f"<details><summary>Show the labels</summary>\n\n{listing}\n\n</details>"
    introduction = (
        f"This model is a classifier that predicts the column {inline_code(str(task.label_column))}. `recipes.load` "
        f"and `recipes serve` always answer with one of its {len(labels):,} labels, and give that label's probability."
    )
    return "\n\n".join([PRIVATE_START, "## Labels", introduction, listing, PRIVATE_END])


def usage_section(task: Task, name: str, source: ModelSource, head: Head, model: ModelArguments, images: bool) -> str:
    """Return the section with the Python snippets that load the model called `name`, and ask it as it was trained.

    `model` says whether it is an adapter, and how its base is quantized. `images` adds an image to the example.
    """
    row, prompt = _example(task, images)
    values = {
        "name_literal": json.dumps(name),
        "system_prompt_literal": _literal(task.system_prompt) if task.system_prompt else None,
        "row_literal": _literal(row),
        "prompt_literal": _literal(prompt),
        "template_kwargs": task.thinking_kwargs | task.chat_template_kwargs,
    }
    template = Template(_USAGE_TEMPLATE.read_text(encoding="utf-8"))
    section = template.render(
        task=task,
        model=model,
        source=source,
        images=images,
        is_reward_model=head is SCORE_HEAD,
        auto_class=source.auto_class(head).__name__,
        fence=backtick_fence(" ".join(str(value) for value in values.values()), shortest=3),
        **values,
    )
    return section.strip()


def _example(task: Task, images: bool) -> tuple[str | dict[str, Any], str]:
    """Return a made-up row for `predict`, and the text of the prompt that it becomes. No train row is ever shown."""
    row: dict[str, Any]
    if task.prompt_template:
        composer = Composer(task.prompt_template)
        row = {column: f"your {column}" for column in composer.prompt_columns}
        prompt = composer.composed(row)[PROMPT_COLUMN]
    else:
        prompt = "The text to classify" if task.is_classifier else "What is 2 + 3?"
        if not images:
            return prompt, prompt
        prompt = "What is this?"
        row = {"prompt": prompt}

    if images:
        row["images"] = ["image.png"] * max(1, prompt.count(IMAGE_PLACEHOLDER))
        prompt = prompt.replace(IMAGE_PLACEHOLDER, "")
    return row, prompt


def _literal(value: object) -> str:
    """Return a text, or a dict of texts, as Python code on one line."""
    return json.dumps(value, ensure_ascii=False)


def is_hub_id(name: str) -> bool:
    """Return whether the name has the form NAME or OWNER/NAME, and is not a local file or folder."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


def backtick_fence(text: str, shortest: int) -> str:
    """Return at least `shortest` backticks, and more than `text` has in a row, so `text` can't end a Markdown fence."""
    longest_in_text = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_in_text + 1)


def inline_code(text: str) -> str:
    """Return the text as a Markdown code span on one line, so that nothing in it is read as markup."""
    text = " ".join(text.split())
    fence = backtick_fence(text, shortest=1)
    padding = " " if "`" in text else ""  # A backtick at either end of the text would otherwise join the fence.
    return f"{fence}{padding}{text}{padding}{fence}"


def code_cell(text: str) -> str:
    """Return the text as a code span for a cell of a Markdown table, which a bare | would end."""
    return inline_code(text).replace("|", "\\|")
