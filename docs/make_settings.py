"""Write docs/reference/settings.md from the dataclasses: python docs/make_settings.py"""

import importlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from recipes.config.arguments import AskArguments, DataArguments, RowArguments, RunArguments
from recipes.config.commands import COMMANDS, RECIPES
from recipes.config.defaults import shared_defaults
from recipes.config.model_arguments import ModelArguments
from recipes.config.values import defaults_of, fields_of
from recipes.inference.settings import InferenceArguments

PAGE = Path(__file__).parent / "reference" / "settings.md"
INTRODUCTION = """\
<!-- Written by docs/make_settings.py. Change the dataclasses, and run that script. -->

# Settings

Each setting is a flag and a YAML key, and flags win over `--config`. `--help` has the common ones and `--help-all` the
rest. A recipe also takes every field of TRL's `ModelConfig` and of its trainer's config, which those libraries
document. An empty default means that the setting is unset. [Some defaults](defaults.md) are chosen for each run."""
# The classes that several commands take, by their headings.
SHARED = {
    ModelArguments: "Model",
    AskArguments: "Prompts",
    RowArguments: "Rows",
    DataArguments: "Data sets",
    RunArguments: "Run",
    InferenceArguments: "Inference",
}


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("recipes.")


def declared_in(cls: type) -> list[str]:
    """Its settings, without those that it inherits."""
    return [name for name in inspect.get_annotations(cls) if name in fields_of([cls])]


def own_settings(classes: Sequence[type]) -> list[str]:
    """Those that are neither a library's nor in a shared section."""
    bases = [base for cls in classes for base in cls.__mro__ if is_ours(base) and base not in SHARED]
    names = [name for base in bases for name in inspect.get_annotations(base)]
    return [name for name in dict.fromkeys(names) if name in fields_of(classes)]


def shown(value: Any) -> str:
    if value is None or value == "":
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|").replace("<", r"\<") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def settings_table(classes: Sequence[type], descriptions: Mapping[str, str | None], defaults: Mapping[str, Any]) -> str:
    """A description of None takes the field's own. Where a library's config has the field too, that is ours."""
    classes = sorted(classes, key=is_ours)
    fields, values = fields_of(classes), defaults_of(classes) | dict(defaults)
    rows = [
        (f"`--{name}`", shown(values[name]), description or fields[name].metadata["help"])
        for name, description in descriptions.items()
    ]
    return table(("flag", "default", "meaning"), rows)


def changed_defaults(ours: Mapping[str, Any], config: type) -> list[tuple[str, str, str]]:
    theirs = defaults_of([config])
    return [(f"`--{name}`", shown(value), shown(theirs[name])) for name, value in ours.items() if value != theirs[name]]


def shared_links(classes: Sequence[type]) -> str:
    titles = [title for shared, title in SHARED.items() if any(issubclass(cls, shared) for cls in classes)]
    return ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles)


def shared_sections() -> list[str]:
    parts = ["## Shared settings", "Each recipe and command below names the groups that it takes."]
    for cls, title in SHARED.items():
        parts += [f"### {title}", settings_table([cls], dict.fromkeys(declared_in(cls)), {})]
    rows = changed_defaults(shared_defaults({"push_to_hub": True}), TrainingArguments)
    return [*parts, "### Defaults of every recipe", table(("flag", "default", "in `TrainingArguments`"), rows)]


def recipe_section(name: str) -> list[str]:
    recipe = importlib.import_module(f"recipes.{name}").RECIPE
    config = next(base for base in recipe.config_class.__mro__ if not is_ours(base))
    full_rate, lora_rate = recipe.learning_rates
    library_rate = shown(defaults_of([config])["learning_rate"])
    rates = ("`--learning_rate`", f"{shown(full_rate)}, or {shown(lora_rate)} with `--use_peft`", library_rate)
    library_defaults = {key: value for key, value in recipe.all_defaults.items() if key in fields_of([config])}
    descriptions = dict(recipe.in_short_help)
    descriptions |= {key: None for key in own_settings(recipe.dataclasses) if key not in descriptions}
    library = config.__module__.partition(".")[0]
    return [
        f"### {name}",
        recipe.summary,
        f"It takes {shared_links(recipe.dataclasses)}, every field of `{library}.{config.__name__}`, and:",
        settings_table(recipe.dataclasses, descriptions, recipe.all_defaults),
        table(("flag", "default", f"in `{config.__name__}`"), [rates, *changed_defaults(library_defaults, config)]),
        *([f"`--loss_type` takes {', '.join(map(shown, recipe.losses))}."] if recipe.losses else []),
    ]


def command_section(name: str) -> list[str]:
    module = importlib.import_module(f"recipes.{name}")
    parts = [f"### {name}", str(module.__doc__).partition("\n\n")[0]]
    if not hasattr(module, "COMMAND"):  # it hands its flags to another command
        own = getattr(module, "HELP", "").partition("Settings:")[2]
        return [*parts, f"```text{own}\n```"] if own else parts
    classes = module.COMMAND.classes
    links = shared_links(classes)
    usage = f"`recipes {module.COMMAND.usage}` takes{f' {links}, and' if links else ''}:"
    return [*parts, usage, settings_table(classes, dict.fromkeys(own_settings(classes)), {})]


def page() -> str:
    parts = [INTRODUCTION, *shared_sections(), "## Recipes"]
    for name in RECIPES:
        parts += recipe_section(name)
    parts.append("## Commands")
    for name in COMMANDS:
        if name not in RECIPES:
            parts += command_section(name)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
