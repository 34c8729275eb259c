import shutil
import tarfile
from pathlib import Path

import pytest

from recipes import __version__
from recipes.scoring.functions import Function

from support import tiny

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for path in HERE.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder / path.name.removesuffix(".tar.xz"), filter="data")
    return folder


@pytest.fixture
def release():
    return "318cec4"


@pytest.fixture
def rewards_as_then(monkeypatch):
    """Give reward functions the `completions` that 0.1.0 gave them, which are today's `parsed_completions`.

    The archived function also counted the letters of special tokens, which TRL skips. With that one difference taken
    out, all else about its runs can be compared with the release's results.
    """
    stock = Function._arguments

    def arguments(*args):
        found = stock(*args)
        return found | {"completions": found["parsed_completions"]}

    monkeypatch.setattr(Function, "_arguments", arguments)


@pytest.fixture
def has_line():
    """Tell whether one line of what a command printed names all of these facts, in any order."""

    def check(printed, *facts):
        return any(all(str(fact) in line for fact in facts) for line in printed.splitlines())

    return check


@pytest.fixture
def warns_of_other_tokens(has_line):
    """Tell whether a command said that release 0.1.0 made other tokens of the data than the current release does."""
    return lambda printed: has_line(printed, "0.1.0", __version__, "token")


@pytest.fixture
def trains_nothing(cli):
    """Run a command, and tell whether it found the run in `folder` finished and left its result as it was."""

    def check(folder, *words, **values):
        result = Path(folder, "trainer_state.json")
        written_at = result.stat().st_mtime_ns
        printed = cli(*words, **values)
        return result.stat().st_mtime_ns == written_at and "already" in printed.lower()

    return check


@pytest.fixture
def stored(release, unpacked, hub, tmp_path, monkeypatch):
    """Work in a copy of what the release wrote. Gives each run's flags."""
    monkeypatch.chdir(shutil.copytree(unpacked / release, tmp_path / "stored"))
    for folder in filter(Path.is_dir, map(Path, ("base", "teacher", "long", "vision"))):
        hub.repos[f"me/{folder}"] = {"main": {path.name: path.read_bytes() for path in sorted(folder.iterdir())}}
    return tiny.read_json("index.json")["runs"]
