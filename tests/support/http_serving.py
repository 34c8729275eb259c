"""Start `recipes serve` on loopback, and ask it with OpenAI's client or with httpx.

`served_by_command` runs the real command in a process of its own. `served_in_process` runs the same application in a
thread, where a test can look at the weights, and can hold the model back to decide which requests meet.
"""

import base64
import json
import os
import re
import socket
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import httpx
import openai
import uvicorn

from recipes.config.values import instantiate
from recipes.inference.opening import open_models
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.serve import ServePromptArguments
from recipes.serving.app import create_app
from recipes.serving.server import answer_requests, deploy
from recipes.serving.settings import Limits
from recipes.serving.workers import Batcher, Forwarder

from support import tiny

CHAT = "/v1/chat/completions"
PATIENCE = 120  # seconds. This only keeps a failing test from hanging.


def wait_until(condition):
    """Return the first true result of a function."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def user(text):
    return [tiny.turn("user", text)]


def data_url(path):
    return "data:image/png;base64," + base64.b64encode(Path(path).read_bytes()).decode()


def image_chat(*urls, text="what"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return user([*parts, {"type": "text", "text": text}])


def error_of(response):
    """Return a failed response's status, and its error's code and param."""
    assert response.status_code >= 400, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"], error["param"]


def essentials(message):
    """Return a message's content, reasoning, and the name and arguments of each tool call."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    return message.get("content") or "", message.get("reasoning_content") or "", calls


class Client:
    def __init__(self, port, key=""):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.base_url = f"{self.url}/v1"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)
        self.openai = openai.OpenAI(base_url=self.base_url, api_key=key or "none", max_retries=0, timeout=PATIENCE)

    def close(self):
        self.http.close()
        self.openai.close()

    def post(self, path, body, **headers):
        """Send a dict as JSON. Anything else is sent as it is."""
        content = json.dumps(body) if isinstance(body, dict) else body
        return self.http.post(path, content=content, headers={"Content-Type": "application/json"} | headers)

    def predict(self, rows, model=None):
        response = self.post("/predict", {"model": model, "rows": rows})
        assert response.status_code == 200, response.text
        return response.json()["results"]

    def complete(self, model, messages, **fields):
        return self.openai.chat.completions.create(model=model, messages=messages, **fields).to_dict()

    def complete_by_stream(self, model, messages, **fields):
        """Return the completion that OpenAI's client assembles from the chunks, and under "deltas" all their deltas."""
        options = {"stream_options": {"include_usage": True}}
        with self.openai.chat.completions.stream(model=model, messages=messages, **options, **fields) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            completion = stream.current_completion_snapshot.to_dict()
        return completion | {"deltas": [choice.delta.to_dict() for chunk in chunks for choice in chunk.choices]}

    def message(self, model, messages, **fields):
        return self.complete(model, messages, **fields)["choices"][0]["message"]

    def send_without_waiting(self, path, body):
        """Send a request, and return its socket. Closing that hangs up."""
        content = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
        return connection


@contextmanager
def served_by_command(*models, key="", **settings):
    """Yield a client that also has the server's `process`, and `log()`, which returns all that it has printed."""
    from support import processes  # This takes seconds to import.

    if key:
        settings["serve_key_env"] = "TEST_SERVE_KEY"
    argv = ["serve", *map(str, models), *tiny.flags({"port": 0, "use_cpu": True} | settings)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        process = processes._CONTEXT.Process(target=processes._child, args=(argv, {"TEST_SERVE_KEY": key}, log, None))
        process.start()

        def announced_port():
            assert process.is_alive(), log.read_text()
            return re.search(r"POST http://127\.0\.0\.1:(\d+)/predict", log.read_text())

        try:
            with closing(Client(int(wait_until(announced_port)[1]), key)) as client:
                client.process = process
                client.log = log.read_text
                yield client
        finally:
            process.kill()
            process.join()


@contextmanager
def served_in_process(*models, key="", **settings):
    """Yield a client that also has the loaded `models` by name, and all the `jobs` that the worker was given."""
    settings = {"use_cpu": True} | settings
    classes = (InferenceArguments, ServePromptArguments, LabelArguments, ServerArguments)
    arguments = [instantiate(cls, settings) for cls in classes]
    deployments = deploy(partial(open_models, [os.fspath(name) for name in models], *arguments, all_are_served=True))

    worker = Forwarder(8) if settings.get("base_url") else Batcher()
    jobs = []
    submit = worker.submit

    def submit_and_note(new_jobs):
        submit(new_jobs)
        jobs.extend(new_jobs)

    worker.submit = submit_and_note
    app = create_app(deployments, worker, instantiate(Limits, settings), key)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=answer_requests, args=(server, listener, worker), daemon=True)
        thread.start()
        try:
            with closing(Client(listener.getsockname()[1], key)) as client:
                client.models = {deployment.name: deployment.model for deployment in deployments}
                client.jobs = jobs
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


class Passes:
    """Records the token ids of each forward pass at a model's embedding layer, while it is used in a `with` block.

    With `hold_at`, the pass of that number waits for `release()`. Passes are numbered from 1.
    """

    def __init__(self, model, hold_at=None):
        self.ids = []
        self._layer = model.model.get_input_embeddings()
        self._hold_at = hold_at
        self._is_released = threading.Event()

    def __enter__(self):
        self._hook = self._layer.register_forward_pre_hook(self._record)
        return self

    def __exit__(self, *_):
        self.release()
        self._hook.remove()

    @property
    def tokens(self):
        return sum(ids.numel() for ids in self.ids)

    def wait_until_held(self):
        wait_until(lambda: len(self.ids) == self._hold_at)

    def release(self):
        self._is_released.set()

    def _record(self, _, inputs):
        self.ids.append(inputs[0])
        if len(self.ids) == self._hold_at:
            self._is_released.wait(PATIENCE)
