"""Find and run the programs of llama.cpp and Ollama.

    run_program(["llama-quantize", gguf, quantized_gguf, "Q8_0"], folder)

    with serving(["llama-server", "--model", gguf, "--port", str(port)], folder, port, "/health") as server:
        server.request("/tokenize", {"content": "Hi"})

A program runs in `folder`, which gets its log and a file with its process id. If the export is killed, the next export
reads those files and ends the programs that are still running.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from trainers.models.portable import JsonObject
from trainers.runtime.errors import Refusal, RunFailure

CONVERTER = "convert_hf_to_gguf.py"
HOST = "127.0.0.1"  # No other machine can reach a server that listens here.
_TIMEOUT_SECONDS = 900  # This is enough to load a large model, or to answer with it on a CPU.
_PID_FILE_SUFFIX = ".running.pid"
# Such environment variables would change a server's settings, for example its address or its chat template.
_SERVER_VARIABLE_PREFIXES = ("LLAMA_A", "OLLAMA_")


class ProgramFailure(RunFailure):
    """A program ended with an error."""

    def __init__(self, log: Path) -> None:
        last_lines = _last_lines(log)
        super().__init__(f"{log.stem} failed:\n{last_lines}")
        self.last_line = last_lines.rpartition("\n")[2].strip()  # A Python script gives its reason here.


class ServerFailure(RunFailure):
    """A server didn't start, or it answered a request with an error."""


class LlamaCpp:
    """A clone of llama.cpp, which has the converter, and may have built programs."""

    def __init__(self, folder: str | None) -> None:
        """Find the clone and the Python to run its scripts with. Refuse a setup in which the converter can't run."""
        self.folder = Path(folder or os.environ.get("LLAMA_CPP") or "llama.cpp").expanduser().resolve()
        if not (self.folder / CONVERTER).is_file():
            raise Refusal(
                f"llama.cpp's converter is not at {self.folder / CONVERTER}. It comes with the source and needs no "
                "build: `git clone https://github.com/ggml-org/llama.cpp`, then pass that folder as --llama_cpp."
            )
        python_of_clone = self.folder / ".venv" / "bin" / "python"
        self.python = str(python_of_clone) if python_of_clone.is_file() else sys.executable
        if self.python == sys.executable and not find_spec("sentencepiece"):
            raise Refusal('llama.cpp\'s converter needs sentencepiece. Install the extra: pip install -e ".[export]".')

    def program(self, name: str) -> str | None:
        """Return the path of a program in the clone's build folder or on the PATH, or None if it is in neither."""
        return shutil.which(name, path=self.folder / "build" / "bin") or shutil.which(name)


@dataclass(frozen=True)
class Server:
    """A server that was started on this machine."""

    url: str
    log: Path

    def request(self, path: str, body: JsonObject | None = None) -> JsonObject:
        """POST `body` as JSON, or without one send a GET, and return the reply. Raise `ServerFailure` on errors."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        opener = build_opener(ProxyHandler({}))  # A proxy from the environment couldn't reach this server.
        try:
            with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read().decode(errors="replace"))
        except OSError as error:
            reason = error.read().decode(errors="replace")[:500] if isinstance(error, HTTPError) else error
            raise ServerFailure(
                f"{self.log.stem} failed on {path}: {reason}\nThe end of its log:\n{_last_lines(self.log)}"
            ) from error


def run_program(command: Sequence[str | Path], folder: Path, **environment: str) -> None:
    """Run a program to its end. If it fails, raise `ProgramFailure` with the last lines of its log."""
    with _started(command, folder, environment) as (process, log):
        exit_status = process.wait()
        if exit_status != 0:
            raise ProgramFailure(log)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def serving(
    command: Sequence[str | Path], folder: Path, port: int, health_path: str, **environment: str
) -> Iterator[Server]:
    """Start a server that listens on `port`, yield it once `health_path` answers, and end it after the block."""
    with _started(command, folder, environment) as (process, log):
        server = Server(f"http://{HOST}:{port}", log)
        _wait_until_ready(server, process, health_path)
        yield server


def end_leftovers(folder: Path) -> None:
    """End any programs that a killed export left running in `folder`."""
    for pid_file in folder.glob(f"*{_PID_FILE_SUFFIX}"):
        with suppress(psutil.Error, ValueError):
            pid, start_time = json.loads(pid_file.read_text())
            process = psutil.Process(pid)
            # Process ids are reused, so the start time must match too.
            if abs(process.create_time() - start_time) < 1:
                _kill_with_children(process)


def _wait_until_ready(server: Server, process: psutil.Popen, health_path: str) -> None:
    """Return once the server answers. Raise `ServerFailure` if it exits first, or takes too long."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ServerFailure):
            server.request(health_path)
            return
        time.sleep(0.1)
    raise ServerFailure(f"{server.log.stem} didn't start:\n{_last_lines(server.log)}")


@contextmanager
def _started(
    command: Sequence[str | Path], folder: Path, environment: dict[str, str]
) -> Iterator[tuple[psutil.Popen, Path]]:
    """Start a program, yield its process and the path of its log, and kill it after the block."""
    arguments = [str(argument) for argument in command]
    is_python_script = arguments[1].endswith(".py")
    program_name = Path(arguments[1] if is_python_script else arguments[0]).stem
    log = folder / f"{program_name}.log"

    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_SERVER_VARIABLE_PREFIXES)}
    with log.open("ab") as output:
        process = psutil.Popen(
            arguments, cwd=folder, env=inherited | environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        pid_file = folder / f"{process.pid}{_PID_FILE_SUFFIX}"
        pid_file.write_text(json.dumps([process.pid, process.create_time()]))
        yield process, log
    finally:
        with suppress(psutil.Error):
            _kill_with_children(process)


def _kill_with_children(process: psutil.Process) -> None:
    for member in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait(timeout=10)


def _last_lines(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join(f"  {line[:300]}" for line in lines[-8:])
