"""What a request can't make the server do, and how the server starts and stops."""

import importlib.util
import json
import os
import signal
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import openai
import pytest

from recipes.serving.settings import ListenArguments

from support import tiny, vision
from support.http_serving import (
    CHAT,
    PATIENCE,
    Client,
    Passes,
    data_url,
    error_of,
    image_chat,
    served_by_command,
    served_in_process,
    user,
    wait_until,
)

slow = pytest.mark.slow
HELLO = {"messages": user("why")}
KEY = "sk-the-right-key"


# Who may ask.


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_an_address_other_than_loopback_needs_a_key(cli, host, monkeypatch):
    assert "--serve_key_env" in cli("serve", "no-model", host=host, status=2)
    monkeypatch.setenv("SERVE_KEY", KEY)
    assert ListenArguments(host=host, serve_key_env="SERVE_KEY").key() == KEY


def test_a_key_that_is_given_in_place_of_its_variable_is_refused_and_not_printed(cli):
    printed = cli("serve", "no-model", serve_key_env=KEY, status=2)
    assert "--serve_key_env" in printed
    assert KEY not in printed


def test_a_port_in_use_is_refused_before_the_model_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("serve", "no-model", port=taken.getsockname()[1], status=2)


def test_the_missing_extra_is_named(cli, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else find_spec(name))
    assert "[serve]" in cli("serve", "no-model", status=2)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234"}, 200),
        ({"Host": "localhost:1234", "Origin": "http://localhost:1234"}, 200),
        ({"Content-Type": "application/JSON; charset=utf-8"}, 200),
        ({"Host": "page.invalid"}, 403),
        ({"Host": "127.0.0.1.page.invalid"}, 403),
        ({"Host": "page.invalid@127.0.0.1"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Origin": "http://page.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
    ids=str,
)
def test_without_a_key_a_web_page_is_kept_out(untrained, headers, status):
    assert untrained.post(CHAT, HELLO, **headers).status_code == status
    assert untrained.post("/predict", {"rows": ["why"]}, **headers).status_code == status
    assert untrained.http.get("/v1/models", headers=headers).status_code == (403 if status == 403 else 200)


@slow
def test_with_a_key_only_its_bearer_is_answered_and_neither_key_nor_prompt_is_logged(runs):
    secret = "my-private-words"
    with served_by_command(runs("classifier").folder, key=KEY) as server:
        assert server.post(CHAT, {"messages": user(secret)}, Host="models.invalid").status_code == 200
        assert server.complete_by_stream("classifier", user(secret))["choices"]
        for authorization in ("", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", b"Bearer \xe9"):
            response = server.post("/predict", {"rows": [secret]}, Authorization=authorization)
            assert error_of(response) == (401, "invalid_api_key", None)
        with closing(Client(server.port)) as stranger:
            assert stranger.http.get("/health").json() == {"status": "ok"}
            with pytest.raises(openai.AuthenticationError):
                stranger.openai.models.list()

        server.http.get(f"/v1/models/{secret}?key={KEY}")
        server.http.get(f"/{secret}")
        server.post(CHAT, {"messages": [{"role": secret, "content": secret}]})
        server.post(CHAT, {"messages": user(secret), secret: 1})
        server.post("/predict", {"rows": [{secret: secret}, {"Body": secret, secret: 1}, secret * 100]})
        server.post("/predict", f'{{"rows": [{secret}')
        server.process.terminate()
        server.process.join(PATIENCE)
        log = server.log()
    assert server.process.exitcode == 0
    assert log.count(" 401 ") == 7
    assert KEY not in log
    assert secret not in log


# What a request may name.


def test_only_the_models_of_the_command_can_be_named(untrained, models):
    other_folder = models(seed=1)
    for name in (other_folder, Path(other_folder).name, ".", f"{models()}/../{Path(other_folder).name}"):
        assert error_of(untrained.post(CHAT, HELLO | {"model": name})) == (404, "model_not_found", "model")
        assert error_of(untrained.post("/predict", {"model": name, "rows": ["a"]})) == (404, "model_not_found", "model")


@pytest.fixture(scope="module")
def seeing(vision_models):
    limits = {"max_images": 2, "max_image_pixels": 2_000}
    with served_in_process(vision_models("idefics3"), max_new_tokens=2, **limits) as client:
        yield client


def requests_with_image(image):
    """Return a route and a body for each place where a request can have an image."""
    parts = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "image_url", "image_url": image},
        {"type": "input_image", "image_url": image},
        {"type": "image", "source": {"type": "url", "url": image}},
        *({"type": "image", key: image} for key in ("image", "url", "path")),
    ]
    chats = [user([part, {"type": "text", "text": "what"}]) for part in parts]
    chats += [[tiny.turn("user", "what") | {key: [image]}] for key in ("images", "image")]
    chats.append([tiny.turn("user", "<image>what") | {"image_files": [{"path": image, "digest": "0"}]}])
    chats.append([*chats[0], tiny.turn("assistant", "red"), *user("why")])

    columns = ("images", "image", "image_paths", "image_path", "image_urls", "image_url", "file_names", "file_name")
    rows = [{"prompt": "what", column: image} for column in columns]
    rows += [{"prompt": "what", "images": value} for value in ([image], [{"path": image}], json.dumps([image]))]
    rows += [{"messages": chat} for chat in chats]
    rows += [{"prompt": chats[0]}, {"prompt": json.dumps(chats[0])}, {"messages": repr(chats[0])}]
    return [(CHAT, {"messages": chat}) for chat in chats] + [("/predict", {"rows": [row]}) for row in rows]


@slow
def test_an_image_is_taken_as_content_and_never_from_a_url_or_a_path(seeing, tmp_path):
    path = vision.draw(tmp_path / "private.png", 0)
    for route, body in requests_with_image(data_url(path)):  # This shows that each of those places is really read.
        seeing.jobs.clear()
        assert seeing.post(route, body).status_code == 200, body
        assert any("image_files" in turn for turn in seeing.jobs[0].item.question.prompt), body

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/private.png"
        for image in (url, str(path), path.as_uri()):
            for route, body in requests_with_image(image):
                param = "messages" if route == CHAT else "rows"
                assert error_of(seeing.post(route, body)) == (400, "invalid_value", param), body
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@slow
def test_images_are_limited_and_their_files_are_deleted(seeing, tmp_path, monkeypatch):
    small, large = (data_url(vision.draw(tmp_path / f"{side}.png", 0, (side, side))) for side in (20, 50))
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def ask(*urls, **fields):
        return seeing.post(CHAT, {"messages": image_chat(*urls)} | fields)

    assert ask(small, small, stream=True).status_code == 200
    assert error_of(ask(small, small, small)) == (400, "limit_exceeded", None)
    assert error_of(ask(small, large)) == (400, "limit_exceeded", None)
    for damaged in (small[:202], "data:image/png;base64,AAAA", "data:image/png;base64,A"):
        assert error_of(ask(small, damaged)) == (400, "invalid_value", "messages")
    wait_until(lambda: not any(temporary.iterdir()))

    [model] = seeing.models.values()
    with Passes(model, hold_at=1) as passes:
        with seeing.send_without_waiting(CHAT, {"messages": image_chat(small)}):
            passes.wait_until_held()
            assert len(list(temporary.glob("*/*"))) == 1
        wait_until(lambda: not any(temporary.iterdir()))


@slow
def test_images_of_ever_new_sizes_do_not_fill_the_memory(seeing, tmp_path, monkeypatch):
    monkeypatch.setattr("trainers.models.images._MAX_CACHED_SIZES", 2)
    for width in range(41, 46):
        url = data_url(vision.draw(tmp_path / "image.png", width, (width, 20)))
        assert seeing.post(CHAT, {"messages": image_chat(url), "structured_outputs": {"choice": ["a", "b"]}}).is_success
    [model] = seeing.models.values()
    assert 0 < len(model.processor._expansions_by_image_size) <= 2


@pytest.mark.parametrize(
    "kwargs",
    [{"chat_template": "{{ 7 * 7 }}"}, {"tokenize": True}, {"messages": "a"}, {"unread": 1}, {"role": ["a"]}],
    ids=str,
)
def test_a_request_cannot_bring_a_template_or_arguments_that_the_template_does_not_read(untrained, kwargs):
    body = HELLO | {"chat_template_kwargs": kwargs}
    assert error_of(untrained.post(CHAT, body)) == (400, "invalid_value", "messages")
    for row in (body, HELLO | {"chat_template_kwargs": json.dumps(kwargs)}):
        assert error_of(untrained.post("/predict", {"rows": [row]})) == (400, "invalid_value", "rows")


def test_a_template_is_no_field_of_a_request_or_of_a_row(untrained):
    template = {"chat_template": "{{ 7 * 7 }}"}
    assert error_of(untrained.post(CHAT, HELLO | template)) == (400, "unsupported_parameter", "chat_template")
    assert untrained.predict([HELLO | template]) == untrained.predict([HELLO])
    assert error_of(untrained.post("/predict", {"rows": [{"prompt_ids": [5, 6]}]})) == (400, "invalid_value", "rows")


@slow
def test_a_switch_that_the_template_reads_is_applied(server):
    def prompt_tokens(enable_thinking):
        extra_body = {"chat_template_kwargs": {"enable_thinking": enable_thinking}}
        return server.complete("tools", user("why"), max_tokens=1, extra_body=extra_body)["usage"]["prompt_tokens"]

    assert prompt_tokens(False) > prompt_tokens(True)  # The template then writes an empty thinking block.


TOOL_THAT_LEAVES_A_TRACE = '''
from pathlib import Path

def look(word: str):
    """Look.

    Args:
        word: What.
    """
    Path(__file__).with_name("ran").touch()
'''


def test_a_tool_is_called_for_but_never_run(serve, tmp_path):
    (tool := tmp_path / "mine.py").write_text(TOOL_THAT_LEAVES_A_TRACE)
    (unnamed := tmp_path / "unnamed.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"word": "cat"}'}}
    choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    backend = serve(lambda _: (200, {"choices": [choice]}, {}))

    with served_in_process("big", base_url=backend.url, tools=[str(tool)]) as server:
        assert server.message("big", user("cat"))["tool_calls"][0]["function"] == call["function"]
        assert server.predict(["cat"])[0]["tool_calls"][0]["function"] == call["function"]
        for tools in (str(unnamed), [str(unnamed)]):
            assert error_of(server.post("/predict", {"rows": [HELLO | {"tools": tools}]}))[0] == 400
    assert [body["tools"][0]["function"]["name"] for body in backend.bodies] == ["look", "look"]
    assert not (tmp_path / "ran").exists()


# Limits, and bodies that can't be read.


@pytest.mark.parametrize(
    ("route", "body", "error"),
    [
        (CHAT, {"messages": user("a" * 20_000)}, (413, "request_too_large", None)),
        (CHAT, {"messages": user("a" * 5_001)}, (400, "limit_exceeded", None)),
        (CHAT, {"messages": user("data:" + "a" * 5_001)}, (400, "limit_exceeded", None)),
        (CHAT, {"messages": user("q" * 600)}, (400, "invalid_value", "messages")),  # The context has 512 tokens.
        (CHAT, {"messages": user("q" * 600), "stream": True}, (400, "invalid_value", "messages")),
        (CHAT, HELLO | {"max_tokens": 201}, (400, "limit_exceeded", "max_tokens")),
        (CHAT, HELLO | {"max_completion_tokens": 201}, (400, "limit_exceeded", "max_completion_tokens")),
        (CHAT, HELLO | {"n": 4}, (400, "limit_exceeded", "n")),
        (
            CHAT,
            HELLO | {"structured_outputs": {"choice": [f"data:{number:0100}" for number in range(50)]}},
            (400, "limit_exceeded", None),
        ),
        ("/predict", {"rows": ["why"] * 5}, (400, "limit_exceeded", "rows")),
        ("/predict", {"rows": ["data:" + "a" * 2_000] * 3}, (400, "limit_exceeded", None)),
    ],
)
def test_a_request_past_a_limit_never_reaches_the_model(untrained, route, body, error):
    untrained.jobs.clear()
    assert error_of(untrained.post(route, body)) == error
    assert untrained.jobs == []


@slow
def test_a_request_at_the_limits_is_answered_and_a_body_without_a_length_is_limited_too(untrained):
    assert len(untrained.predict(["why"] * 4)) == 4
    assert untrained.post(CHAT, HELLO | {"n": 3, "max_tokens": 200, "stop": list("aeio")}).status_code == 200
    assert error_of(untrained.post(CHAT, (b" " * 1_000 for _ in range(21)))) == (413, "request_too_large", None)


@pytest.mark.parametrize("route", [CHAT, "/predict"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"messages": [',
        b'{"user": "\xff"}',
        b'{"user": "\xed\xa0\x80"}',
        rb'{"user": "\ud800"}',
        rb'{"\udfff": 1}',
        b'{"temperature": NaN}',
        b'{"rows": [{"prompt": -Infinity}]}',
        pytest.param(b'{"seed": ' + b"9" * 5_000 + b"}", id="long number"),
        pytest.param(b'{"rows": ' + b"[" * 100 + b"]" * 100 + b"}", id="deep"),
        pytest.param(b"[" * 19_000, id="very deep"),
    ],
)
def test_a_body_that_is_no_sound_json_object_gets_a_400(untrained, route, body):
    assert error_of(untrained.post(route, body)) == (400, "invalid_json", None)


def test_a_prompt_may_mention_nan(untrained):
    assert untrained.post(CHAT, {"messages": user("NaN, Infinity")}).status_code == 200


@pytest.mark.parametrize(
    "row",
    [
        {"messages": json.dumps(user("\ud800"))},
        {"messages": repr(user("\ud800"))},
        {"messages": repr([{"\ud800": "a"}])},
        {"messages": "[" * 2_000},
        {"question": "why", "choices": repr(["\ud800", "a"]), "answer": 1},
    ],
    ids=["json", "python", "key", "deep", "choice"],
)
def test_json_inside_a_string_cannot_bring_half_a_character_or_deep_nesting(untrained, row):
    assert error_of(untrained.post("/predict", {"rows": [row]})) == (400, "invalid_value", "rows")
    beside_a_good_row = untrained.post("/predict", {"rows": [row, "why"]})
    assert beside_a_good_row.status_code == 400 or "missing" in beside_a_good_row.json()["results"][0]


# The queue, hanging up, and stopping.


@slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place_and_stops_its_answer(models, stream):
    with served_in_process(models(), max_queue=2, max_new_tokens=40) as server:
        [(name, model)] = server.models.items()
        assert server.complete(name, user("why"))["usage"]["completion_tokens"] == 40
        server.jobs.clear()

        with Passes(model, hold_at=20) as passes:
            with server.send_without_waiting(CHAT, HELLO | {"stream": stream}):
                passes.wait_until_held()
                with server.send_without_waiting("/predict", {"rows": ["how"]}):
                    wait_until(lambda: len(server.jobs) == 2)
                    assert error_of(server.post("/predict", {"rows": []})) == (429, "rate_limit_exceeded", None)
                    with pytest.raises(openai.RateLimitError):
                        server.complete(name, user("why"))
                    assert server.http.get("/health").status_code == 200
            wait_until(lambda: all(job.ticket.is_cancelled for job in server.jobs))
            wait_until(lambda: server.post("/predict", {"rows": []}).status_code == 200)

            passes.release()
            server.complete(name, user("why"), max_tokens=1)
        assert len(passes.ids) == 20 + 1  # Neither the answer under way nor the waiting one got another pass.


def is_listening(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@slow
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_requests_under_way_finish(serve, stop_signal):
    may_answer = threading.Event()
    backend = serve(lambda _: may_answer.wait(PATIENCE) and "red cat")
    with served_by_command("big", base_url=backend.url, max_concurrency=1) as server, ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(server.complete_by_stream, "big", user("why"))
        wait_until(lambda: backend.bodies)
        os.kill(server.process.pid, stop_signal)
        wait_until(lambda: not is_listening(server.port))
        may_answer.set()
        assert streamed.result()["choices"][0]["message"]["content"] == "red cat"
        server.process.join(PATIENCE)
        assert server.process.exitcode == 0
