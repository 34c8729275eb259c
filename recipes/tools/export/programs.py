"""Run llama.cpp's and Ollama's programs. A server listens on loopback alone, and none outlives the next export."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

from trainers.runtime.errors import Refusal, RunFailure

CONVERTER = "convert_hf_to_gguf.py"
_PATIENCE = 900  # seconds, for loading a large model or answering with it on a CPU


class LlamaCpp:
    """Its source folder, which has the converter, and its programs, built there or on the PATH."""

    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder or os.environ.get("LLAMA_CPP") or "llama.cpp").expanduser().resolve()
        if not (self.folder / CONVERTER).is_file():
            raise Refusal(
                f"llama.cpp's converter is not at {self.folder / CONVERTER}. It comes with the source and needs no "
                "build: `git clone https://github.com/ggml-org/llama.cpp`, then pass that folder as --llama_cpp."
            )
        own = self.folder / ".venv" / "bin" / "python"
        self.python = str(own) if own.is_file() else sys.executable
        if self.python == sys.executable and not find_spec("sentencepiece"):
            raise Refusal('llama.cpp\'s converter needs sentencepiece. Install the extra: pip install ".[export]".')

    def program(self, name: str) -> str | None:
        return shutil.which(name, path=self.folder / "build" / "bin") or shutil.which(name)


def run_program(command: Sequence[str | Path], folder: Path, **environment: str) -> None:
    with _started(command, folder, environment) as (process, log):
        if process.wait():
            raise RunFailure(f"{log.stem} failed:\n{_end_of(log)}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(
    command: Sequence[str | Path], folder: Path, port: int, health: str, **environment: str
) -> Iterator[Callable[..., Any]]:
    """Start a server, and wait until its path `health` answers. Yields a function that sends it JSON."""

    def request(path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        message = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(message, timeout=_PATIENCE) as response:
                return json.loads(response.read().decode(errors="replace"))
        except OSError as error:
            reason = error.read().decode(errors="replace")[:500] if isinstance(error, HTTPError) else error
            raise RunFailure(f"{log.stem} failed on {path}: {reason}\nThe end of its log:\n{_end_of(log)}") from error

    with _started(command, folder, environment) as (process, log):
        deadline = time.monotonic() + _PATIENCE
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(RunFailure):
                request(health)
                break
            time.sleep(0.1)
        else:
            raise RunFailure(f"{log.stem} didn't start:\n{_end_of(log)}")
        yield request


def end_leftovers(folder: Path) -> None:
    """The programs that a killed export had started there. A process is known by its id and its start."""
    for note in folder.glob("*.running.pid"):
        with suppress(psutil.Error, ValueError):
            pid, started = json.loads(note.read_text())
            process = psutil.Process(pid)
            if abs(process.create_time() - started) < 1:
                _end(process)


@contextmanager
def _started(
    command: Sequence[str | Path], folder: Path, environment: dict[str, str]
) -> Iterator[tuple[psutil.Popen, Path]]:
    name = Path(command[1] if str(command[1]).endswith(".py") else command[0]).stem
    # These would give a server other settings than the check is made for, such as another address or template.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("LLAMA_A", "OLLAMA_"))}
    log = folder / f"{name}.log"
    with log.open("ab") as output:
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=inherited | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        (folder / f"{process.pid}.running.pid").write_text(json.dumps([process.pid, process.create_time()]))
        yield process, log
    finally:
        with suppress(psutil.Error):
            _end(process)


def _end(process: psutil.Process) -> None:
    for one in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            one.kill()
    process.wait(10)


def _end_of(log: Path) -> str:
    return "\n".join(f"  {line[:300]}" for line in log.read_text(errors="replace").splitlines()[-8:])
