"""How many threads a command starts, how they wait, and which systems it runs on."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from trainers.runtime import cgroups, threads

VARIABLES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch uses GNU OpenMP only on Linux")
@pytest.mark.parametrize(
    ("variables", "spins"),
    [({}, threads._SPINS_BEFORE_SLEEPING), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)],
)
def test_openmp_gets_the_shorter_wait_unless_the_user_chose_one(variables, spins):
    result = run_python("import recipes.sft, torch", OMP_DISPLAY_ENV="VERBOSE", **variables)
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, {}, "3"),
        ({"cpu.max": "50000 100000"}, {}, "1"),
        ({"cpu/job/cpu.cfs_quota_us": "400000", "cpu/job/cpu.cfs_period_us": "100000"}, {}, "4"),
        ({"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, {}, None),
        ({"cpu.max": "800000 100000"}, {"LOCAL_WORLD_SIZE": "4"}, "2"),
        ({"cpu.max": "4800000 100000"}, {}, None),  # That is more than the physical cores.
        ({"cpu.max": "200000 100000"}, {"OMP_NUM_THREADS": "16"}, "16"),
        ({"cpu.max": "200000 100000"}, {"MKL_NUM_THREADS": "16"}, None),
    ],
)
def test_the_threads_stay_within_a_containers_quota(files, variables, expected, tmp_path, monkeypatch):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents["proc/self/cgroup"] = "2:cpu,cpuacct:/job/step\n0::/job/step"
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    with monkeypatch.context() as before_importing_torch:
        before_importing_torch.setattr(threads, "cpu_limits", lambda: cgroups.cpu_limits(tmp_path))
        before_importing_torch.setattr(psutil, "cpu_count", lambda logical: 32)
        before_importing_torch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        before_importing_torch.setattr(os, "environ", dict(variables))
        before_importing_torch.delitem(sys.modules, "torch")
        threads.choose_thread_defaults()
        chosen = os.environ.get("OMP_NUM_THREADS")
    assert chosen == expected


@pytest.mark.parametrize(("program", "status"), [("recipes", 2), ("-m", 2), ("train.py", 1)])
def test_windows_is_told_to_use_wsl(program, status):
    code = f"import sys, importlib.util, pathlib; sys.platform = 'win32'; sys.argv = {json.dumps([program])}"
    result = run_python(f"{code}; import recipes")
    assert result.returncode == status and "WSL" in result.stderr
    assert ("Traceback" in result.stderr) == (program == "train.py")
