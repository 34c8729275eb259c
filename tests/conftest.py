import gc
import os
import shutil
import tempfile
from functools import cache

from support.stand_in_hub import Hub
from support.stand_in_server import Server

# Before the libraries are imported: they read these once. Nothing in the tests can then reach another host.
_HUB = Hub()
_HOME = tempfile.TemporaryDirectory()
for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
    os.environ.pop(name, None)
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_HOME=_HOME.name,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    DO_NOT_TRACK="1",
    DS_ACCELERATOR="cpu",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import transformers  # noqa: E402

from recipes.__main__ import main  # noqa: E402

from support import tiny, vision  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish(session):
    gc.freeze()  # Trainer collects garbage in each run, which with the imported libraries takes most of a tiny one.


@pytest.fixture(autouse=True)
def same_random_state():
    """Start every test from one seed, so that its result doesn't depend on the tests that ran before it."""
    transformers.set_seed(0)


@pytest.fixture(autouse=True)
def blank_curves(request, monkeypatch):
    """Drawing them takes a third of a tiny run."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)


@pytest.fixture(autouse=True)
def nothing_destroyed_on_the_hub():
    """Fail a test in which the product asked for that, even if it swallowed the hub's refusal."""
    _HUB.destructive.clear()
    yield
    assert _HUB.destructive == []


@pytest.fixture
def hub():
    _HUB.reset()
    return _HUB


@pytest.fixture
def serve():
    """Starts stand-ins for an OpenAI-compatible server."""
    servers = []
    yield lambda reply, **options: servers.append(Server(reply, **options)) or servers[-1]
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("gpt2") is the folder of a tiny random model of that architecture."""
    made = {}

    def folder(kind="llama", **options):
        key = repr((kind, options))
        if key not in made:
            made[key] = tiny.save_model(tmp_path_factory.mktemp(kind), kind, **options)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    """The same for models that take images."""
    return cache(lambda kind: vision.save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """For each recipe, a folder with 22 train rows and 7 test rows."""
    return {recipe: tiny.save_data(tmp_path_factory.mktemp(recipe), recipe) for recipe in tiny.RECIPES}


@pytest.fixture
def settings(models, data, tmp_path):
    """A short fp32 run on the CPU. An override of None removes a setting."""

    def make(recipe, **overrides):
        values = {
            "model_name_or_path": models(),
            "dataset_name": data[recipe],
            "output_dir": tmp_path / "run",
            "per_device_train_batch_size": 4,
            "max_steps": 4,
            "max_length": 48 if recipe == "clm" else 128,
            "learning_rate": 1e-3,
            "logging_steps": 1,
            "bf16": False,
            "use_cpu": True,
        }
        if recipe in tiny.REWARDED:
            values |= {"reward_funcs": "support.tiny.letters", "num_generations": 2, "max_completion_length": 6}
        if recipe == "distill":
            values |= {"teacher_model_name_or_path": models(seed=1), "max_completion_length": 6}
        return {name: value for name, value in (values | overrides).items() if value is not None}

    return make


@pytest.fixture
def cli(capsys):
    """Run a command, check its exit status, and return all that it printed."""

    def run(*words, status=0, **values):
        capsys.readouterr()
        code = 0
        try:
            main([*map(str, words), *tiny.flags(values)])
        except SystemExit as stop:
            code = stop.code
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        assert "Traceback" not in printed
        return printed

    return run


@pytest.fixture
def train(cli, settings):
    return lambda recipe, status=0, **overrides: cli(recipe, status=status, **settings(recipe, **overrides))


@pytest.fixture(scope="session")
def _finished_runs():
    return {}


@pytest.fixture
def trained(train, _finished_runs, tmp_path, tmp_path_factory):
    """trained("sft", use_peft=True) is the folder of such a finished run, for a test that only needs one.

    Each combination of settings is trained once for all tests. Every test gets its own copy, in tmp_path / name.
    """

    def copy_of_run(recipe, name="run", **overrides):
        key = repr((recipe, sorted(overrides.items())))
        if key not in _finished_runs:
            folder = tmp_path_factory.mktemp(f"trained-{recipe}") / "run"
            train(recipe, output_dir=folder, **overrides)
            _finished_runs[key] = folder
        transformers.set_seed(0)  # so that it makes no difference whether this test did the training
        return shutil.copytree(_finished_runs[key], tmp_path / name, symlinks=True)

    return copy_of_run


@pytest.fixture
def tokens(train, tmp_path):
    """What a recipe would train on, given rows or a path."""

    def dump(source, recipe="sft", **overrides):
        path = tiny.write_rows(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        train(recipe, dataset_name=path, dry_run=True, dump_tokens=tmp_path / "dump.jsonl", **overrides)
        return tiny.read_rows(tmp_path / "dump.jsonl")

    return dump
