"""Write docs/reference/settings.md from the dataclasses that define the settings.

python docs/make_settings.py
"""

import importlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from transformers import TrainingArguments

from recipes.config.arguments import AskArguments, DataArguments, PromptArguments, RowArguments, RunArguments
from recipes.config.commands import COMMANDS, RECIPES
from recipes.config.defaults import shared_defaults
from recipes.config.model_arguments import ModelArguments
from recipes.config.values import defaults_of, description_of, fields_of
from recipes.core.recipe import Recipe
from recipes.inference.settings import InferenceArguments, LabelArguments

PAGE = Path(__file__).parent / "reference" / "settings.md"
INTRODUCTION = """\
<!-- Written by docs/make_settings.py. Change the dataclasses, and run that script. -->

# Settings

Each setting is a flag and a YAML key, and flags win over `--config`. `--help` has the common ones and `--help-all` the
rest. A recipe also takes every field of TRL's `ModelConfig` and of its trainer's config, which those libraries
document. An empty default means that the setting is unset. [Some defaults](defaults.md) are chosen for each run."""
# The groups of settings that several commands take, each with the heading of its section.
SHARED_GROUPS: dict[type, str] = {
    ModelArguments: "Model",
    AskArguments: "Prompts",
    PromptArguments: "Columns",
    RowArguments: "Rows",
    DataArguments: "Data sets",
    RunArguments: "Run",
    InferenceArguments: "Inference",
    LabelArguments: "Labels",
}


def is_from_this_package(cls: type) -> bool:
    return cls.__module__.startswith("recipes.")


def settings_declared_in(cls: type) -> list[str]:
    """Return the names of a dataclass's settings, without the settings that it inherits."""
    fields = fields_of([cls])
    return [name for name in inspect.get_annotations(cls) if name in fields]


def unshared_settings(classes: Sequence[type]) -> list[str]:
    """Return the names of the classes' settings that come neither from a library nor from one of `SHARED_GROUPS`."""
    declared: list[str] = []
    for cls in classes:
        for base in cls.__mro__:
            if is_from_this_package(base) and base not in SHARED_GROUPS:
                declared += inspect.get_annotations(base)
    fields = fields_of(classes)
    return [name for name in dict.fromkeys(declared) if name in fields]


def format_value(value: object) -> str:
    """Return a setting's value as Markdown code, or an empty string if the setting is unset."""
    if value is None or value == "":
        return ""
    if isinstance(value, bool):
        return "`true`" if value else "`false`"
    return f"`{value}`"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, escaping the characters that would end a cell or start an HTML tag."""
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [cell.replace("|", r"\|").replace("<", r"\<") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def settings_table(
    classes: Sequence[type], descriptions: Mapping[str, str | None], default_overrides: Mapping[str, object]
) -> str:
    """Return a table with the flag, the default and the meaning of each setting in `descriptions`.

    A setting whose description is None gets the help text of its field.
    """
    # This package's classes go last, so that their field is used where a library's config has one of the same name.
    classes = sorted(classes, key=is_from_this_package)
    fields = fields_of(classes)
    defaults = defaults_of(classes) | dict(default_overrides)
    rows = []
    for name, description in descriptions.items():
        meaning = description or description_of(fields[name])
        rows.append((f"`--{name}`", format_value(defaults[name]), meaning))
    return markdown_table(("flag", "default", "meaning"), rows)


def changed_default_rows(defaults: Mapping[str, object], library_config: type) -> list[tuple[str, str, str]]:
    """Return a table row for each default that differs from the library's: the flag, the default, and the library's."""
    library_defaults = defaults_of([library_config])
    return [
        (f"`--{name}`", format_value(value), format_value(library_defaults[name]))
        for name, value in defaults.items()
        if value != library_defaults[name]
    ]


def links_to_shared_groups(classes: Sequence[type]) -> str:
    """Return comma-separated links to the sections of the shared groups that the classes include."""
    links = []
    for group, heading in SHARED_GROUPS.items():
        if any(issubclass(cls, group) for cls in classes):
            anchor = heading.lower().replace(" ", "-")
            links.append(f"[{heading}](#{anchor})")
    return ", ".join(links)


def shared_sections() -> list[str]:
    """Return the paragraphs about the shared groups of settings, and about the defaults that all recipes change."""
    paragraphs = ["## Shared settings", "Each recipe and command below names the groups that it takes."]
    for group, heading in SHARED_GROUPS.items():
        paragraphs.append(f"### {heading}")
        paragraphs.append(settings_table([group], dict.fromkeys(settings_declared_in(group)), {}))

    defaults = shared_defaults({"push_to_hub": True})  # This includes the defaults that apply only when pushing.
    rows = changed_default_rows(defaults, TrainingArguments)
    paragraphs.append("### Defaults of every recipe")
    paragraphs.append(markdown_table(("flag", "default", "in `TrainingArguments`"), rows))
    return paragraphs


def recipe_defaults_table(recipe: Recipe, library_config: type) -> str:
    """Return a table of the recipe's learning rates, and of its other defaults that differ from the library's."""
    full_rate, lora_rate = recipe.learning_rates
    learning_rate_row = (
        "`--learning_rate`",
        f"{format_value(full_rate)}, or {format_value(lora_rate)} with `--use_peft`",
        format_value(defaults_of([library_config])["learning_rate"]),
    )
    library_fields = fields_of([library_config])
    defaults = {name: value for name, value in recipe.all_defaults.items() if name in library_fields}
    rows = [learning_rate_row, *changed_default_rows(defaults, library_config)]
    return markdown_table(("flag", "default", f"in `{library_config.__name__}`"), rows)


def recipe_section(name: str) -> list[str]:
    """Return the paragraphs about one recipe: its summary, its own settings, its defaults and its losses."""
    recipe: Recipe = importlib.import_module(f"recipes.{name}").RECIPE
    # A recipe's config class may be this package's subclass of a library's config.
    library_config = next(base for base in recipe.config_class.__mro__ if not is_from_this_package(base))
    library = library_config.__module__.partition(".")[0]
    links = links_to_shared_groups(recipe.dataclasses)

    descriptions = dict(recipe.in_short_help)
    for setting in unshared_settings(recipe.dataclasses):
        descriptions.setdefault(setting, None)

    paragraphs = [
        f"### {name}",
        recipe.summary,
        f"It takes {links}, every field of `{library}.{library_config.__name__}`, and:",
        settings_table(recipe.dataclasses, descriptions, recipe.all_defaults),
        recipe_defaults_table(recipe, library_config),
    ]
    if recipe.losses:
        losses = ", ".join(format_value(loss) for loss in recipe.losses)
        paragraphs.append(f"`--loss_type` takes {losses}.")
    return paragraphs


def command_section(name: str) -> list[str]:
    """Return the paragraphs about a command that is not a recipe: its summary and its settings."""
    module = importlib.import_module(f"recipes.{name}")
    summary = str(module.__doc__).partition("\n\n")[0]
    paragraphs = [f"### {name}", summary]

    # A command without `COMMAND` passes its flags on to another command. Any of its own are listed in its help text.
    if not hasattr(module, "COMMAND"):
        settings_help = getattr(module, "HELP", "").partition("Settings:")[2]
        if settings_help:
            paragraphs.append(f"```text{settings_help}\n```")
        return paragraphs

    command = module.COMMAND
    links = links_to_shared_groups(command.classes)
    if links:
        paragraphs.append(f"`recipes {command.usage}` takes {links}, and:")
    else:
        paragraphs.append(f"`recipes {command.usage}` takes:")
    paragraphs.append(settings_table(command.classes, dict.fromkeys(unshared_settings(command.classes)), {}))
    return paragraphs


def page() -> str:
    """Return the text of docs/reference/settings.md."""
    paragraphs = [INTRODUCTION, *shared_sections(), "## Recipes"]
    for name in RECIPES:
        paragraphs += recipe_section(name)
    paragraphs.append("## Commands")
    for name in COMMANDS:
        if name not in RECIPES:
            paragraphs += command_section(name)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
