"""Time every command that doesn't train, from the shell and from Python, on a small input and one 10 times as large.

    python benchmarks/commands.py                       # all cases, with the public data under data/
    python benchmarks/commands.py audit map_csv --repeats 3

Each measurement has its own process, an empty token cache and an empty working folder. From the shell it is the whole
command. From Python it is the call alone, after PyTorch and TRL are imported. `export` needs LLAMA_CPP to name a clone
of llama.cpp. `command_inputs.py` has the cases.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO, NamedTuple

from command_inputs import CASES, Call, Inputs, answer_as_writer
from fresh_process import in_new_process
from ranges import span

FACTORS = (1, 10)
CLIENTS = 16
# A process inherits its parent's peak memory, so this file imports no large library, and its children do the work.
PYTHON_CALL = """
import json, pathlib, sys, time
command, target, settings, _, prompts = json.loads(sys.argv[1])
import recipes
if command != "report":
    import torch, transformers.generation.utils, trl.trainer.sft_trainer
start = time.perf_counter()
if command == "serve":
    recipes.load(target, **settings).predict(prompts)
else:
    getattr(recipes, command).run(*filter(None, [target]), **settings)
pathlib.Path("seconds").write_text(str(time.perf_counter() - start))
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


class Writer(BaseHTTPRequestHandler):
    """Stands in for the OpenAI-compatible server that `synthesize` asks."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_for_rows = request["messages"][-1]["content"].startswith("{")  # The command's first request is only a trial.
        message = {"role": "assistant", "content": answer_as_writer(request["messages"]) if is_for_rows else "Yes."}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class WriterServer(ThreadingHTTPServer):
    request_queue_size = 128  # With the default of 5, concurrent requests would wait a second to connect.


def prepare(case: str, inputs: Inputs) -> Call:
    """Write a case's input files, without printing anything."""
    with open(os.devnull, "w") as silence, redirect_stdout(silence), redirect_stderr(silence):
        return CASES[case](inputs)


def shell_command(call: Call) -> list[str]:
    words = [sys.executable, "-m", f"recipes.{call.command}", *filter(None, [call.target])]
    for name, value in call.settings.items():
        words += [f"--{name}", str(value)]
    return words


def start(command: list[str], folder: str, log: IO[str]) -> subprocess.Popen:
    environment = os.environ | {"HF_DATASETS_CACHE": str(Path(folder, "cache"))}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)


def wait_for_peak_bytes(process: subprocess.Popen, log: IO[str], may_be_stopped: bool = False) -> int:
    """Wait for the process, and return its peak memory or that of its largest child. Exit if it has failed."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not may_be_stopped:
        log.seek(0)
        raise SystemExit(f"{process.args} failed:\n{log.read()}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure_from_python(call: Call) -> Cost:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        process = start([sys.executable, "-c", PYTHON_CALL, json.dumps(call)], folder, log)
        peak_bytes = wait_for_peak_bytes(process, log)
        return Cost(float(Path(folder, "seconds").read_text()), peak_bytes)


def measure_from_shell(call: Call) -> Cost:
    """Time the whole command. For `serve`, that is from its start until it has answered all requests."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        if call.command != "serve":
            peak_bytes = wait_for_peak_bytes(start(shell_command(call), folder, log), log)
            return Cost(time.perf_counter() - start_time, peak_bytes)

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        process = start([*shell_command(call), "--port", str(port)], folder, log)
        try:
            ask_when_ready(f"http://127.0.0.1:{port}", call.prompts, process)
            seconds = time.perf_counter() - start_time
        finally:
            process.terminate()
        return Cost(seconds, wait_for_peak_bytes(process, log, may_be_stopped=True))


def ask_when_ready(url: str, prompts: tuple[str, ...], server: subprocess.Popen) -> None:
    """Wait until the server answers, and then send it each prompt as a request of its own, from several clients."""
    while True:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            break
        if server.poll() is not None:
            raise SystemExit(f"{server.args} didn't start.")
        time.sleep(0.05)

    def ask(prompt: str) -> None:
        body = json.dumps({"rows": [prompt]}).encode()
        request = urllib.request.Request(f"{url}/predict", body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request).close()

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(ask, prompts))


def describe_seconds(costs: list[Cost]) -> str:
    return span((cost.seconds for cost in costs), 1)


def measure_case(case: str, options: argparse.Namespace, writer_url: str) -> list[str]:
    """Return the cells of a case's line in the table. Each has the small input's figure, and then the large one's."""
    with tempfile.TemporaryDirectory() as folder:
        calls = []
        for factor in FACTORS:
            inputs = Inputs(options.data.resolve(), Path(folder, str(factor)), factor, writer_url)
            inputs.folder.mkdir()
            calls.append(in_new_process(prepare, case, inputs))

        from_shell: list[list[Cost]] = [[] for _ in calls]
        from_python: list[list[Cost]] = [[] for _ in calls]
        for _ in range(options.repeats):
            for index, call in enumerate(calls):
                from_shell[index].append(measure_from_shell(call))
                from_python[index].append(measure_from_python(call))

    small_seconds, large_seconds = (statistics.median(cost.seconds for cost in costs) for costs in from_python)
    return [
        case,
        "; ".join(call.size for call in calls),
        "; ".join(describe_seconds(costs) for costs in from_shell),
        "; ".join(describe_seconds(costs) for costs in from_python),
        f"{large_seconds / small_seconds:.1f}",
        "; ".join(f"{max(cost.peak_bytes for cost in costs) / 1e9:.2f}" for costs in from_shell),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"The default is all of them: {', '.join(CASES)}.")
    parser.add_argument("--data", type=Path, default=Path("data"), help="The folder of public data.")
    parser.add_argument("--repeats", type=int, default=1, help="Measure so many times in turns, and give the range.")
    options = parser.parse_args()
    for case in options.cases:
        if case not in CASES:
            parser.error(f"There is no case {case}. Choose from {', '.join(CASES)}.")

    writer = WriterServer(("127.0.0.1", 0), Writer)
    threading.Thread(target=writer.serve_forever, daemon=True).start()
    print("| case | inputs | seconds from the shell | seconds from Python | growth from Python | peak GB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for case in options.cases or CASES:
        cells = measure_case(case, options, f"http://127.0.0.1:{writer.server_port}/v1")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
