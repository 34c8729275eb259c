"""Two real CPU processes over gloo."""

import os
import signal
import subprocess
import sys

import pytest

from recipes.launch import launch_files

from support import tiny
from support.printed_lines import has_line
from support.processes import free_port, spawn
from support.stand_in_hub import WRITE_TOKEN

# Adam would blow rounding up; 22 rows in steps of 4 leave the second process none in an epoch's last step.
EXACT = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 7}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("sft", {"generate_during_eval": True, "max_new_tokens": 2, "metrics": "exact_match"}),
        ("sft", {"streaming": True, "normalize_constant": 10}),
        ("dpo", {"use_peft": True, "max_train_samples": 21}),
        ("reward", {"max_train_samples": 19}),
        ("clm", {"activation_checkpointing": True}),
    ],
)
def test_two_processes_equal_one_at_the_same_global_batch(recipe, options, train, settings, tmp_path):
    train(recipe, output_dir=tmp_path / "one", **EXACT, **options)
    statuses, printed = spawn(recipe, settings(recipe, per_device_train_batch_size=2, **EXACT, **options), processes=2)
    assert statuses == [0, 0], printed
    assert printed.count("Saved") == 1
    tiny.assert_same_weights(tmp_path / "one", tmp_path / "run", 1e-5)
    one, two = (tiny.read_json(tmp_path, name, "eval_results.json") for name in ("one", "run"))
    names = one.keys() & {
        "eval_perplexity",
        "eval_accuracy",
        "eval_margin",
        "eval_rewards/accuracies",
        "eval_exact_match",
    }
    assert names and {name: two[name] for name in names} == pytest.approx({name: one[name] for name in names}, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_two_processes_hold_out_the_rows_that_one_does(streaming, train, settings, data, tmp_path):
    options = EXACT | {"dataset_name": data["sft"] / "train.jsonl", "eval_fraction": 0.2, "streaming": streaming}
    train("sft", output_dir=tmp_path / "one", **options)
    statuses, printed = spawn("sft", settings("sft", per_device_train_batch_size=2, **options), processes=2)
    assert statuses == [0, 0], printed
    tiny.assert_same_weights(tmp_path / "one", tmp_path / "run", 1e-5)
    one, two = (tiny.read_json(tmp_path, name, "eval_results.json") for name in ("one", "run"))
    assert one["eval_samples"] == two["eval_samples"] == 5  # a fifth of 22, rounded up
    assert two["eval_perplexity"] == pytest.approx(one["eval_perplexity"], rel=1e-4)


@pytest.mark.slow
def test_a_signal_to_one_then_a_kill_then_one_upload(hub, settings, tmp_path):
    values = settings("dpo", max_steps=6, save_steps=2, per_device_train_batch_size=2)
    assert spawn("dpo", values | {"output_dir": tmp_path / "whole"}, processes=2)[0] == [0, 0]
    values |= {"push_to_hub": True, "hub_token": WRITE_TOKEN}
    assert spawn("dpo", values, processes=2, fault=("step", 1, [signal.SIGUSR1]))[0] == [128 + signal.SIGUSR1] * 2
    # The main process writes all of its part of checkpoint-4, and the other none of its own.
    assert spawn("dpo", values, processes=2, fault=("checkpoint", 2, [signal.SIGKILL]))[0] == [1, -signal.SIGKILL]
    statuses, printed = spawn("dpo", values, processes=2)
    assert statuses == [0, 0] and has_line(printed, "Resuming", tmp_path / "run/checkpoint-2")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert hub.commits == [("me/run", "main")]


@pytest.mark.slow
def test_a_data_error_ends_both(settings, tmp_path):
    (path := tmp_path / "bad.jsonl").write_text("{broken\n")
    statuses, printed = spawn("sft", settings("sft", dataset_name=path), processes=2)
    assert statuses == [2, 2] and has_line(printed, "bad.jsonl", "line 1")


def crash(*_):
    raise MemoryError


@pytest.mark.slow
def test_no_process_waits_for_one_that_has_failed(settings):
    statuses, printed = spawn("sft", settings("sft"), processes=2, fault=("tokenised", 1, [crash]))
    assert statuses == [1, 1] and has_line(printed, "process 1")


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
@pytest.mark.slow
def test_launchers(launcher, settings, tmp_path):
    start = {
        "torchrun": [
            "torch.distributed.run",
            "--nproc_per_node",
            2,
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            free_port(),
        ],
        "accelerate": [
            "accelerate.commands.launch",
            "--config_file",
            launch_files()["cpu_2.yaml"],
            "--main_process_port",
            free_port(),
        ],
    }[launcher]
    command = [sys.executable, "-m", *map(str, start), "-m", "recipes.reward", *tiny.flags(settings("reward"))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert has_line(done.stdout, "device", "cpu", 2) and (tmp_path / "run/checkpoint-4/rng_state_1.pth").exists()


def test_launch_files_are_listed_copied_and_valid(cli, tmp_path):
    from accelerate.commands.config.config_args import load_config_from_file

    listed = cli("launch")
    for name, path in launch_files().items():
        assert name in listed
        if path.parent.name == "accelerate":
            assert load_config_from_file(str(path)).num_processes >= 1
    cli("launch", "slurm.sh", tmp_path)
    subprocess.run(["bash", "-n", tmp_path / "slurm.sh"], check=True)
    assert has_line(cli("launch", "slurm.sh", tmp_path, status=2), tmp_path / "slurm.sh")


@pytest.fixture
def slurm(tmp_path):
    """Runs slurm.sh with stand-ins for Slurm's programs, and returns what they were called with."""

    def run(launcher, job_state="JobState=RUNNING PreemptTime=None", **variables):
        stand_ins = {
            "scontrol": f'echo scontrol "$@" >> calls.txt; [ $2 = job ] && echo "{job_state}" || echo 127.0.0.1',
            "scancel": 'echo scancel "$@" >> calls.txt; touch signalled',
            "srun": 'echo srun "$1 $2" >> calls.txt; shift 3; export BATCH_PID=$PPID; exec "$@"',
            "accelerate": launcher,
        }
        for name, script in stand_ins.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        job = {"NNODES": "2", "NODEID": "1", "GPUS_ON_NODE": "4", "CPUS_PER_TASK": "32", "JOB_NODELIST": "a,b"}
        environment = {f"SLURM_{name}": value for name, value in (job | {"JOB_ID": "70"} | variables).items()}
        files = launch_files()
        command = ["bash", files["slurm.sh"], files["zero3.yaml"], "sft", "--run_name", "two words"]
        subprocess.run(
            command, cwd=tmp_path, env=environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, timeout=60
        )
        return (tmp_path / "calls.txt").read_text().splitlines()

    return run


def test_the_slurm_script_gives_its_cpus_to_the_step_and_joins_the_nodes(slurm, tmp_path):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser

    calls = slurm('shift; printf "%s\\n" "$@" > launch.txt; echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT > patience.txt')
    assert "srun --cpus-per-task 32" in calls and int((tmp_path / "patience.txt").read_text()) >= 3600
    words = (tmp_path / "launch.txt").read_text().splitlines()
    args = _validate_launch_command(launch_command_parser().parse_args(words))[0]
    assert (args.num_processes, args.machine_rank, args.deepspeed_multinode_launcher) == (8, 1, "standard")
    assert args.training_script_args == ["--run_name", "two words"]


@pytest.mark.parametrize(
    ("status", "preempted_at", "is_requeued"),
    [(143, "2026-01-02T03:04:05", True), (0, "2026-01-02T03:04:05", False), (1, "None", False)],
)
def test_a_preempted_job_is_requeued_unless_it_finished(status, preempted_at, is_requeued, slurm):
    calls = slurm(f"exit {status}", f"JobState=RUNNING\n PreemptEligibleTime=2026 PreemptTime={preempted_at}")
    assert ("scontrol requeue 70" in calls) == is_requeued


def test_the_task_that_has_its_arrays_id_signals_and_requeues_itself_alone(slurm):
    out_of_time = "kill -USR1 $BATCH_PID; until [ -e signalled ]; do sleep 0.05; done; exit 138"
    calls = slurm(out_of_time, ARRAY_JOB_ID="70", ARRAY_TASK_ID="3")
    assert calls[-2:] == ["scancel --signal=USR1 70_3.0", "scontrol requeue 70_3"]
