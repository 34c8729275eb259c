"""Keeping the best model, stopping early, and what the trackers and a log file get."""

import os
import re
import signal
import sqlite3
from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import processes, tiny
from support.printed_lines import has_line
from support.processes import spawn

KILL = [signal.SIGKILL]
# The eval loss of these falls for a few steps, and then rises.
OVERFITS = {"max_train_samples": 4, "learning_rate": 1e-2, "max_steps": 30, "lr_scheduler_type": "constant"}


def curve(folder):
    history = tiny.read_json(folder, "trainer_state.json")["log_history"]
    return [(entry["step"], entry["eval_loss"]) for entry in history if "eval_loss" in entry]


@pytest.mark.parametrize("saving", [{}, {"save_steps": 30}])
def test_the_best_step_is_kept_and_named_and_the_curve_stays_true(saving, train, tmp_path):
    printed = train("sft", output_dir=tmp_path / "last", eval_steps=3, **OVERFITS)
    step, loss = min(curve(tmp_path / "last")[1:], key=lambda point: point[1])
    assert step < 30 and has_line(printed, f"step {step}", f"{loss:.4g}", "--load_best_model_at_end")
    printed = train("sft", eval_steps=3, load_best_model_at_end=True, **OVERFITS, **saving)
    assert curve(tmp_path / "run") == curve(tmp_path / "last") and "--load_best_model_at_end" not in printed
    for text in (printed, (tmp_path / "run/README.md").read_text()):
        assert has_line(text, "kept", f"step {step}", 30, "eval_loss")
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_loss"] == loss
    tiny.assert_same_weights(tmp_path / "run", tmp_path / f"run/checkpoint-{step}")


def test_keeping_the_best_brings_its_own_schedule_and_needs_eval_data(train, data, tmp_path):
    train("sft", load_best_model_at_end=True, max_steps=20)
    assert [step for step, _ in curve(tmp_path / "run")] == [0, 10, 20]
    as_in_trainer = {"eval_strategy": "steps", "logging_steps": 2, "output_dir": tmp_path / "by_logs"}
    train("sft", load_best_model_at_end=True, **as_in_trainer)
    assert [step for step, _ in curve(tmp_path / "by_logs")] == [0, 2, 4]
    options = {"dataset_name": data["sft"] / "train.jsonl", "early_stopping_patience": 2}
    assert has_line(train("sft", status=2, **options), "--early_stopping_patience", "--eval_dataset_name")


@pytest.mark.slow
@pytest.mark.parametrize("killed", ["while waiting", "after stopping"])
def test_early_stopping_is_exact_across_a_resume(killed, train, settings, tmp_path):
    options = OVERFITS | {"eval_steps": 2, "early_stopping_patience": 3}
    assert has_line(train("sft", output_dir=tmp_path / "whole", **options), "early")
    points = curve(tmp_path / "whole")
    last = points[-1][0]
    assert min(points[1:], key=lambda point: point[1])[0] == last - 6 and last < 30
    fault = ("step", last - 1, KILL) if killed == "while waiting" else ("result", last // 2 + 1, KILL)
    assert spawn("sft", settings("sft", **options), fault=fault)[0] == [-signal.SIGKILL]
    assert "Resuming" in train("sft", **options) and curve(tmp_path / "run") == points
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert has_line(train("sft", **options), "already")


@pytest.fixture
def resumed(settings):
    """Killed after a step that it has logged and not saved, then lengthened."""

    def run(tracker, **options):
        values = settings("sft", report_to=tracker, save_steps=2, **options)
        assert spawn("sft", values, fault=("step", 4, KILL))[0] == [-signal.SIGKILL]
        statuses, printed = spawn("sft", values | {"max_steps": 5})
        assert statuses == [0] and "Traceback" not in printed and "rror" not in printed, printed
        return printed

    return run


@pytest.mark.slow
def test_tensorboard_has_one_run_and_a_log_file_plain_lines(resumed, tmp_path):
    printed = resumed("tensorboard", generate_during_eval=True, max_new_tokens=1)
    [folder] = (tmp_path / "run/runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert [point.step for point in events.Scalars("train/loss")] == [1, 2, 3, 4, 5]
    assert [point.step for point in events.Scalars("eval/loss")] == [0, 5]
    assert "samples/1/text_summary" in events.Tags()["tensors"]
    assert re.findall(r"^step (\d): loss .* [\d,]+ tokens/s, \d:\d\d:\d\d left$", printed, re.MULTILINE) == list("345")
    assert not re.search(r"\x1b|it/s|%\|", printed)


@pytest.fixture
def tracking(tmp_path, monkeypatch):
    """Local stores, for the processes that `spawn` starts. Nothing is reported to anyone."""
    variables = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {f"{name}_DIR": tmp_path for name in ("WANDB", "WANDB_CACHE", "WANDB_CONFIG", "WANDB_DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return {"env": variables}


@pytest.fixture
def config(tracking, tmp_path):
    (path := tmp_path / "env.yaml").write_text(
        "env:\n" + "".join(f"  {k}: '{v}'\n" for k, v in tracking["env"].items())
    )
    return path


@pytest.mark.slow
def test_mlflow_has_one_run_with_its_parameters(resumed, config, tracking):
    import mlflow

    resumed("mlflow", config=config)
    client = mlflow.MlflowClient(tracking["env"]["MLFLOW_TRACKING_URI"])
    [run] = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert run.data.params["learning_rate"] == "0.001" and run.info.status == "FINISHED"
    for name, steps in {"eval_loss": [0, 5], "loss": [1, 2, 3, 4, 5]}.items():
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, name)) == steps


@pytest.mark.slow
def test_a_run_that_raises_is_marked_as_failed(train, tracking, monkeypatch):
    import mlflow
    import wandb

    codes, finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code: codes.append(exit_code) or finish(run, exit_code))
    train("sft", status=1, report_to=["mlflow", "wandb"], learning_rate=1e30)
    [run] = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert run.info.status == "FAILED" and codes == [1]


@pytest.mark.slow
def test_a_run_that_wandb_has_deleted_is_replaced(train, tracking, tmp_path, monkeypatch):
    import wandb

    def without_deleted_run(id, **options):
        if id == deleted:
            raise wandb.errors.CommError("previously created and deleted")
        return init(id=id, **options)

    train("sft", report_to="wandb", max_steps=1)
    init, deleted = wandb.init, tiny.read_json(tmp_path, "run/run_state.json")["trackers"]["wandb"]
    monkeypatch.setattr(wandb, "init", without_deleted_run)
    assert has_line(train("sft", report_to="wandb", max_steps=2), "note", deleted)
    assert tiny.read_json(tmp_path, "run/run_state.json")["trackers"]["wandb"] != deleted


@pytest.mark.slow
def test_each_training_of_one_process_is_one_run_in_mlflow(train, tracking, tmp_path):
    import mlflow

    for name in "abc":
        train("sft", report_to="mlflow", output_dir=tmp_path / name)
    runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert [bool(run.data.params and run.data.metrics) for run in runs] == [True] * 3


@pytest.mark.slow
def test_trackio_has_one_run(settings):
    values = settings("sft", report_to="trackio", project="resumed")
    for steps in (2, 4):
        statuses, printed = spawn("sft", values | {"max_steps": steps})
        assert statuses == [0], printed
    with sqlite3.connect(f"{os.environ['HF_HOME']}/trackio/resumed.db") as store:
        rows = store.execute("SELECT run_id, metrics FROM metrics").fetchall()
    assert len({run for run, _ in rows}) == 1 and sum(b"eval/loss" in bytes(metrics) for _, metrics in rows) == 3


@pytest.mark.slow
def test_trackio_has_each_step_once_and_a_run_for_each_training_of_one_name(settings, tmp_path):
    values = settings("sft", report_to="trackio", project="named", run_name="same", save_steps=2)
    spawn("sft", values, fault=("step", 4, [processes.flush_trackio, *KILL]))
    for folder in ("run", "other"):
        statuses, printed = spawn("sft", values | {"output_dir": tmp_path / folder})
        assert statuses == [0], printed
    with sqlite3.connect(f"{os.environ['HF_HOME']}/trackio/named.db") as store:
        rows = store.execute("SELECT run_id, metrics FROM metrics").fetchall()
    losses = Counter(run for run, metrics in rows if b'"train/loss"' in bytes(metrics))
    assert list(losses.values()) == [4, 4]


@pytest.mark.slow
def test_wandb_has_one_run_and_no_token(resumed, config, tmp_path):
    resumed("wandb", config=config, model_init_kwargs={"token": "hf_SECRET"})
    attempts = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(attempts) == 2 and len({path.name for path in attempts}) == 1
    assert not [path for path in tmp_path.glob("wandb/**/*") if path.is_file() and b"SECRET" in path.read_bytes()]
