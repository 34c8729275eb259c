"""Imports point one way."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from recipes import toolkit
from recipes.config.commands import COMMANDS, RECIPES

ROOT = Path(__file__).parent.parent
# A module may import from its own layer and from those after it.
LAYERS = [
    ("recipes.__main__", *(f"recipes.{name}" for name in COMMANDS), "recipes.audits", "recipes.sweeps"),
    ("recipes.toolkit",),
    ("recipes.run",),
    ("recipes.core",),
    ("recipes.evaluation",),
    ("recipes.inference",),
    ("recipes.compat.prompts", "recipes.compat.data_files"),
    ("recipes.data",),
    ("recipes.config",),
    ("recipes.compat",),
    ("recipes.storage",),
    ("callbacks",),
    ("trainers",),
    ("trainers.compact",),
    ("trainers.models",),
    ("trainers.runtime",),
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("recipes", "callbacks", "trainers")
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    """Also those inside functions, and those made only for type checkers."""
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, module
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & FILES.keys() - {"recipes"}


GRAPH = {module: imports(module) for module in FILES if module != "recipes"}


def layer(module):
    matches = [
        (name, index) for index, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"{name}.")
    ]
    return max(matches)[1]


def test_no_module_imports_a_higher_layer():
    assert [
        (module, other) for module, others in GRAPH.items() for other in others if layer(other) < layer(module)
    ] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_the_data_layer_never_sees_a_runs_settings():
    assert [
        module for module in GRAPH if module.startswith("recipes.data") and "recipes.config.settings" in GRAPH[module]
    ] == []


def test_only_the_demo_and_the_audit_import_a_recipe():
    recipes = {f"recipes.{name}" for name in RECIPES}
    assert {module for module, others in GRAPH.items() if others & recipes} == {"recipes.demo", "recipes.audit"}


@pytest.mark.parametrize("command", ["audit", "sweep"])
def test_the_composed_commands_use_only_the_public_interface(command):
    own = {module for module in GRAPH if module.startswith(f"recipes.{command}")}
    public = {"recipes.toolkit", "recipes.run", "recipes.evaluate", "recipes.generate", "recipes.sft", "trainers"}
    assert set().union(*(GRAPH[module] for module in own)) - own <= public
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in toolkit.__all__ if f"`{name}" not in page] == []


@pytest.mark.whole_matrix
def test_push_starts_without_the_life_cycle_or_matplotlib():
    code = "import sys, recipes.push; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "recipes.run.hub" in loaded and not {"recipes.run.lifecycle", "matplotlib"} & set(loaded)


def test_only_the_migrations_know_a_particular_release():
    outside = (path for module, path in FILES.items() if not module.startswith("recipes.compat"))
    assert [path for path in outside if re.search(r"(first|second).release|0\.1\.0", path.read_text())] == []
