"""Which parts of the package may import which. docs/architecture.md explains the parts."""

import ast
import dataclasses
import graphlib
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from recipes import toolkit
from recipes.config.commands import COMMANDS, RECIPES
from recipes.core.hooks import Hooks

from support import tiny

ROOT = Path(__file__).parent.parent
TOOL_COMMANDS = [name for name in COMMANDS if name not in RECIPES]

# A module belongs to the part with the longest name that it starts with.
PARTS = {
    "trainers": ["trainers"],
    "callbacks": ["callbacks"],
    "helpers": [  # what `data` needs for tokenizers, images and messages. None of it knows a Trainer.
        "trainers.models.endings",
        "trainers.models.image_files",
        "trainers.models.images",
        "trainers.runtime.console",
        "trainers.runtime.errors",
        "trainers.runtime.files",
        "trainers.runtime.processes",
    ],
    "storage": ["recipes.storage"],
    "compat": ["recipes.compat"],
    "config": ["recipes.config"],
    "data": ["recipes.data"],
    "task": ["recipes.task"],
    "core": ["recipes.core", "recipes.run"],
    "inference": ["recipes.inference"],
    "scoring": ["recipes.scoring"],
    "recipe": ["recipes.features", *(f"recipes.{name}" for name in RECIPES)],
    "tool": [
        "recipes.__main__",
        "recipes.audits",
        "recipes.evaluation",
        "recipes.reports",
        "recipes.serving",
        "recipes.sweeps",
        "recipes.synthesis",
        "recipes.tools",
        "recipes.toolkit",
        *(f"recipes.{name}" for name in TOOL_COMMANDS),
    ],
}
TRAINERS = {"trainers", "helpers"}
BELOW_THE_CORE = {"task", "data", "config", "compat", "storage", "callbacks", *TRAINERS}
MAY_IMPORT = {
    "helpers": TRAINERS,
    "trainers": TRAINERS,
    "callbacks": TRAINERS,
    "storage": TRAINERS,
    "compat": {"data", "storage", "callbacks", *TRAINERS},
    "config": {"compat", *TRAINERS},
    "data": {"config", "storage", "helpers"},
    "task": {"data", "config", "compat", "storage", *TRAINERS},
    "core": BELOW_THE_CORE,
    "inference": BELOW_THE_CORE - {"callbacks"},
    "scoring": {"inference", *BELOW_THE_CORE},
    "recipe": {"core", "scoring", *BELOW_THE_CORE},
    "tool": set(PARTS),
}

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("recipes", "callbacks", "trainers")
    for path in (ROOT / package).rglob("*.py")
}


def imported_names(module, for_type_checkers=True):
    """Return the dotted names that a module imports, also inside its functions."""
    tree = ast.parse(FILES[module].read_text())
    if not for_type_checkers:
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


IMPORTS = {module: imported_names(module) & FILES.keys() - {"recipes"} for module in FILES if module != "recipes"}


def part_of(module):
    matches = [(name, part) for part, names in PARTS.items() for name in names if f"{module}.".startswith(f"{name}.")]
    assert matches, f"{module} belongs to no part. Add it to PARTS."
    return max(matches)[1]


def modules_loaded_by(command, *arguments, status=0):
    """Run a command in a new process, and return the names of all modules that it has imported when it exits."""
    code = (
        "import atexit, json, runpy, sys\n"
        "atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
        f"runpy.run_module('recipes.{command}', run_name='__main__', alter_sys=True)"
    )
    result = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return set(json.loads(result.stdout.splitlines()[-1])), result


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_what_it_may(part):
    forbidden = [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others
        if part_of(module) == part and part_of(other) not in {part, *MAY_IMPORT[part]}
    ]
    assert forbidden == []


def test_there_is_no_cycle_but_through_type_annotations():
    graph = {module: imported_names(module, for_type_checkers=False) & IMPORTS.keys() for module in IMPORTS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(IMPORTS)


def test_the_data_layer_knows_neither_a_trainer_nor_a_runs_settings():
    for module in FILES:
        if module.startswith("recipes.data"):
            names = imported_names(module)
            about_trainers = [name for name in names if "Trainer" in name or name.startswith("trl.trainer")]
            assert about_trainers == [], module
            assert "transformers.TrainingArguments" not in names, module
            assert "recipes.config.settings" not in names, module


def test_a_tool_is_imported_only_by_tools_and_a_recipe_only_by_the_demo_and_the_audit():
    recipes = {f"recipes.{name}" for name in RECIPES}
    importers = {module for module, others in IMPORTS.items() if others & recipes}
    assert all(module.startswith(("recipes.demo", "recipes.audit")) for module in importers), importers


@pytest.mark.parametrize("stem", ["audit", "sweep", "synthesi"])  # A command's name and its package's start alike.
def test_the_composed_commands_use_only_the_public_interface(stem):
    own = {module for module in IMPORTS if module.startswith(f"recipes.{stem}")}
    public = {"recipes.toolkit", "recipes.run", "recipes.evaluate", "recipes.generate", "recipes.sft", "trainers"}
    assert set().union(*(IMPORTS[module] for module in own)) - own <= public
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in toolkit.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_settings_have_only_fields_and_checks(name):
    arguments = importlib.import_module(f"recipes.{name}").RECIPE.arguments
    assert dataclasses.is_dataclass(arguments)
    for hook, default in vars(Hooks).items():
        if callable(default) and hook != "check":
            assert getattr(arguments, hook) is default


def test_every_patch_is_listed():
    """Each function that wraps a trainer's method must be named in one of the two lists of patches."""
    lists = FILES["recipes.run.patches"].read_text() + ast.get_docstring(ast.parse(FILES["trainers.speed"].read_text()))
    unlisted = []
    for module, path in FILES.items():
        for function in ast.walk(ast.parse(path.read_text())):
            if not isinstance(function, ast.FunctionDef):
                continue
            inner = [node for node in ast.walk(function) if isinstance(node, ast.FunctionDef) and node is not function]
            decorators = [ast.unparse(decorator) for node in inner for decorator in node.decorator_list]
            if any(text.startswith("wrap_method(") for text in decorators) and function.name not in lists:
                unlisted.append((module, function.name))
    assert unlisted == []


HEAVY_LIBRARIES = {"torch", "transformers", "trl", "datasets", "pandas", "openai", "matplotlib"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_heavy_library(command):
    loaded, result = modules_loaded_by(command, "--help")
    assert "usage: recipes" in result.stdout
    assert loaded & HEAVY_LIBRARIES == set()


@pytest.mark.parametrize(
    "words",
    [
        *([name, "a-model"] for name in (*RECIPES, "evaluate", "generate", "synthesize")),
        ["audit"],
        ["demo"],
        ["sweep", "sft", "a-model"],
    ],
    ids=lambda words: words[0],
)
def test_a_missing_data_file_is_reported_before_any_heavy_library_is_imported(words, tmp_path):
    missing = tmp_path / "missing.jsonl"
    loaded, result = modules_loaded_by(*words, "--dataset_name", missing, status=2)
    assert str(missing) in result.stderr
    assert loaded & HEAVY_LIBRARIES == set()


def test_an_audit_without_a_model_imports_no_torch(data, tmp_path):
    loaded, _ = modules_loaded_by("audit", "--dataset_name", data["dpo"], "--output_dir", tmp_path)
    assert (tmp_path / "audit.csv").is_file()
    assert "torch" not in loaded


def test_runs_and_report_import_no_heavy_library(trained, cli, tmp_path):
    run = trained("sft")
    cli("evaluate", run, metrics="exact_match", max_new_tokens=2, output_dir=tmp_path / "evaluation")
    for words in (["runs", tmp_path], ["report", run, "--output_file", tmp_path / "page.html"]):
        loaded, result = modules_loaded_by(*words)
        assert "exact_match" in result.stdout and loaded & HEAVY_LIBRARIES == set()


@pytest.mark.slow
def test_training_imports_no_scorer_no_inference_and_no_tool(settings):
    loaded, _ = modules_loaded_by("dpo", *tiny.flags(settings("dpo")))
    beyond_the_core = {
        module for module in loaded & IMPORTS.keys() if part_of(module) in ("scoring", "inference", "tool")
    }
    assert beyond_the_core == {"recipes.scoring", "recipes.scoring.settings"}  # which only define --metrics
