"""How many threads a command starts, how they wait, and which systems it runs on."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from trainers.runtime import cgroups, spinning, threads

VARIABLES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


# This program says that the machine is busy and then quiet, and prints after each how many threads it has gained.
WATCHED = """
import os, time, torch
from trainers.runtime import spinning

def gained_after_waiting_for(is_expected):
    deadline = time.monotonic() + (30 if "spinning" in str(spinning.threading.enumerate()) else 0)
    while not is_expected(len(os.listdir("/proc/self/task")) - before) and time.monotonic() < deadline:
        time.sleep(0.01)
    return len(os.listdir("/proc/self/task")) - before

def cpu_time(total=[0, 0]):
    total[:] = total[0] + 100, total[1] + waiting
    return spinning._CpuTime(*total)

waiting = 0
spinning._cpu_time = cpu_time
torch.set_num_threads(2)
values = torch.randn(300, 300)
result = (values @ values).sum()
spinning.stop_spinning_when_busy()
before = len(os.listdir("/proc/self/task"))
waiting = 50
print(gained_after_waiting_for(lambda gained: gained >= len(os.sched_getaffinity(0))))
assert torch.get_num_threads() == 2 and (values @ values).sum() == result
waiting = 1
print(gained_after_waiting_for(lambda gained: gained == 0))
"""
on_linux = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler counters")


@on_linux
@pytest.mark.parametrize("variables", [{}, {"GOMP_SPINCOUNT": "7"}, {"OMP_WAIT_POLICY": "ACTIVE"}])
def test_a_sleeping_team_exists_only_while_the_machine_is_busy_and_the_user_chose_nothing(variables):
    result = run_python(WATCHED, **variables)
    team_size = 0 if variables else len(os.sched_getaffinity(0))
    assert result.stdout.split() == [str(team_size), "0"], result.stderr


@on_linux
def test_the_cpu_time_is_that_of_the_whole_process():
    running_before = spinning._cpu_time().running
    start = time.process_time()
    while time.process_time() < start + 0.2:
        pass
    assert spinning._cpu_time().running - running_before > 0.1e9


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
        threads.limit_threads_to_quota()
        chosen = os.environ.get("OMP_NUM_THREADS")
    assert chosen == expected


@pytest.mark.parametrize(("program", "status"), [("recipes", 2), ("-m", 2), ("train.py", 1)])
def test_windows_is_told_to_use_wsl(program, status):
    code = f"import sys, importlib.util, pathlib; sys.platform = 'win32'; sys.argv = {json.dumps([program])}"
    result = run_python(f"{code}; import recipes")
    assert result.returncode == status and "WSL" in result.stderr
    assert ("Traceback" in result.stderr) == (program == "train.py")
