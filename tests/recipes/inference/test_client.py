"""The client of an OpenAI-compatible server: its list of models, single and streamed requests, images and signals."""

import base64
import gc
import io
import json
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from recipes.config.command import command
from recipes.data.encode import json_digest
from recipes.inference.client import batch
from recipes.inference.client.endpoint import Endpoint
from recipes.inference.client.images import ImagePart
from recipes.inference.client.messages import image_part
from recipes.inference.client.replies import Missing, read_reply
from recipes.inference.client.requests import Request
from recipes.storage.journal import Journal
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import digest_files

from support.printed_lines import has_line
from support.stand_in_server import completion, error


def request_for(content, **fields):
    return Request("a row", {"model": "big", "messages": [{"role": "user", "content": content}], **fields}, {})


def event(delta, finish_reason=None):
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def stream_of(*events):
    return 200, b"".join(events), {"Content-Type": "text/event-stream"}


def test_the_models_are_listed_once_and_without_another_hosts_headers(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-of-the-test")
    server = serve(lambda _: "Hi", models=["big", "small:latest"])
    endpoint = Endpoint(server.url, None, 1)
    assert endpoint.models() == {"big": {"id": "big"}, "small:latest": {"id": "small:latest"}}
    assert [endpoint.lacks(name) for name in ("big", "small", "other")] == [False, False, True]
    endpoint.ask_once(request_for("Hi"))
    assert len(server.headers) == 2
    assert "org-of-the-test" not in "".join(server.headers)


def test_the_two_grammar_fields_are_dropped_together(serve, capsys):
    server = serve(lambda body: error(400, "no") if "grammar" in body else "Hi")
    request = request_for("Hi", grammar="root", structured_outputs={"choice": ["Hi"]}, stop=["\n"])
    [reply] = Endpoint(server.url, None, 1).complete([request], Journal())
    assert read_reply(reply).content == "Hi"
    assert server.bodies[-1].keys() == {"model", "messages", "stop"}
    assert capsys.readouterr().err.count("grammar") == 1


def test_ask_once_neither_retries_nor_prints_nor_counts(serve, capsys):
    server = serve(lambda body: body["messages"][0]["content"])
    endpoint = Endpoint(server.url, None, 1)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(endpoint.ask_once, map(request_for, "abcd")))
    assert [read_reply(reply).content for reply in replies] == list("abcd")

    server.reply = lambda _: error(400, "too long")
    assert "too long" in endpoint.ask_once(request_for("Hi")).reason
    for failure in (error(503, "busy"), completion("half", "abort")):
        server.reply = lambda _, failure=failure: failure
        with pytest.raises(RunFailure):
            endpoint.ask_once(request_for("Hi"))
    assert len(server.bodies) == 7
    assert (endpoint.missing, endpoint.answered, capsys.readouterr().err) == ([], 0, "")


def test_a_streamed_reply_is_assembled(serve):
    call = {"id": "c1", "type": "function", "function": {"name": "weigh", "arguments": '{"item":'}}
    deltas = [
        {"role": "assistant", "reasoning_content": "Hm"},
        {"role": "assistant", "content": "ca", "probability": 0.5},
        {"content": "t", "probability": 0.5, "tool_calls": [{"index": 0, **call}]},
        {"content": None, "tool_calls": [{"index": 0, "id": "", "function": {"arguments": "1}"}}]},
    ]
    ending = [event({}, "tool_calls"), b'data: {"choices": [], "usage": {"total_tokens": 9}}\n\ndata: [DONE]\n\n']
    server = serve(lambda _: stream_of(*map(event, deltas), *ending))
    seen = []
    reply = Endpoint(server.url, None, 1).ask_once(request_for("Hi"), seen.append)

    assert seen == [*deltas, {}]
    assert server.bodies[0]["stream"] and server.bodies[0]["stream_options"] == {"include_usage": True}
    call["function"]["arguments"] = '{"item":1}'
    message = {"role": "assistant", "content": "cat", "reasoning_content": "Hm", "probability": 0.5}
    assert reply["message"] == message | {"tool_calls": [call]}
    assert (reply["finish_reason"], reply["usage"]) == ("tool_calls", {"total_tokens": 9})


@pytest.mark.parametrize("ending", [b"", b'data: {"error": {"message": "no memory"}}\n\n', b"data: [1]\n\n"])
def test_a_stream_that_breaks_off_is_a_failure(ending, serve):
    server = serve(lambda _: stream_of(event({"content": "half"}), ending))
    with pytest.raises(RunFailure):
        Endpoint(server.url, None, 1).ask_once(request_for("Hi"), lambda _: True)


def test_a_server_that_refuses_or_ignores_a_stream(serve):
    server = serve(lambda _: "Hi")
    endpoint = Endpoint(server.url, None, 1)
    seen = []
    assert endpoint.ask_once(request_for("Hi"), seen.append)["message"] == seen[0]
    server.reply = lambda _: error(400, "too long")
    assert "too long" in endpoint.ask_once(request_for("Hi"), seen.append).reason


def test_a_delta_arrives_before_the_stream_ends_and_can_hang_up():
    was_closed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + event({"content": "a"}))
            if self.rfile.read(1) == b"":
                was_closed.set()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        endpoint = Endpoint(f"http://127.0.0.1:{server.server_port}/v1", None, 1)
        assert isinstance(endpoint.ask_once(request_for("Hi"), lambda _: False), Missing)
        assert was_closed.wait(5)


def write_photos(folder, count, side):
    files = []
    for number in range(count):
        path = folder / f"{number}.jpg"
        Image.fromarray(np.random.default_rng(number).integers(256, size=(side, side, 3), dtype=np.uint8)).save(path)
        files.append({"path": str(path), "digest": digest_files([path])})
    return files


def test_an_image_is_encoded_when_it_is_sent_and_freed_afterwards(serve, tmp_path, monkeypatch):
    encoded = []
    encode = ImagePart.encoded
    monkeypatch.setattr(ImagePart, "encoded", lambda part: encoded.append(part) or encode(part))
    sizes = []

    def reply(body):
        sizes.append(len(json.dumps(body)))
        server.bodies.clear()
        return str(len(encoded))

    server = serve(reply)
    endpoint = Endpoint(server.url, None, 1)
    endpoint.ask_once(request_for("This does the imports."))
    requests = [request_for([image_part(file)]) for file in write_photos(tmp_path, 40, 300)]
    gc.disable()  # The memory must not depend on when Python looks for cycles.
    tracemalloc.start()
    try:
        replies = endpoint.complete(requests, Journal())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert [int(read_reply(reply).content) for reply in replies] == list(range(1, 41))
    assert peak < sum(sizes) / 2


def test_answers_about_images_are_found_in_old_and_new_journals(serve, tmp_path, monkeypatch):
    server = serve(lambda _: "new")
    files = write_photos(tmp_path, 2, 16)
    png = io.BytesIO()
    Image.open(files[0]["path"]).save(png, "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    released_body = request_for([{"type": "image_url", "image_url": {"url": url}}]).fields
    old_reply = {"message": {"content": "old"}, "finish_reason": "stop"}
    Journal(tmp_path / "old").add({json_digest([server.url, released_body, 0]): old_reply})

    def answers(journal):
        requests = [request_for([image_part(file)]) for file in files]
        replies = Endpoint(server.url, None, 1).complete(requests, Journal(tmp_path / journal))
        assert all(reply["usage"] is None for reply in replies)
        return [read_reply(reply).content for reply in replies]

    assert answers("old") == answers("old") == ["old", "new"]
    assert len(server.bodies) == 1
    assert answers("new") == ["new", "new"]
    assert server.bodies[1] == released_body
    monkeypatch.delattr(ImagePart, "encoded")
    assert answers("new") == ["new", "new"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("ending", ["answers", "second signal", "time limit"])
def test_a_signal_waits_for_the_requests_under_way(number, ending, serve, tmp_path, capsys, monkeypatch):
    if ending == "time limit":
        monkeypatch.setattr(batch, "_LONGEST_WAIT_AFTER_A_SIGNAL", 0.1)
    all_under_way = threading.Barrier(3)
    test_is_over = threading.Event()

    def reply(_):
        if all_under_way.wait(10) == 0:
            signal.pthread_kill(threading.main_thread().ident, number)
            if ending == "second signal":
                time.sleep(0.5)
                signal.pthread_kill(threading.main_thread().ident, number)
        test_is_over.wait(0.5 if ending == "answers" else 20)
        return "paid for"

    server = serve(reply)
    requests = [request_for(str(row)) for row in range(9)]
    with pytest.raises(SystemExit) as stop, command():
        Endpoint(server.url, None, 3).complete(requests, Journal(tmp_path / "journal"))
    test_is_over.set()

    assert stop.value.code == 128 + number
    assert has_line(capsys.readouterr().err, "waiting", 3)
    assert len(server.bodies) == 3
    assert len(Journal(tmp_path / "journal").entries) == (3 if ending == "answers" else 0)
