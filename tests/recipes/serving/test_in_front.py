"""With --base_url, the same routes stand in front of a server that holds the weights."""

import json
from contextlib import closing

import openai
import pytest

from support import stand_in_server, tiny, vision
from support.http_serving import (
    CHAT,
    Passes,
    data_url,
    error_of,
    essentials,
    image_chat,
    served_by_command,
    served_in_process,
    user,
    wait_until,
)

slow = pytest.mark.slow
HELLO = {"messages": user("why")}


def event_stream(*contents, finish_reason="stop"):
    choices = [{"delta": {"content": content}} for content in contents]
    choices.append({"delta": {}, "finish_reason": finish_reason})
    events = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    return 200, events.encode(), {"Content-Type": "text/event-stream"}


@pytest.fixture(scope="module")
def front():
    """A server in front of a stand-in, which is its `backend`."""
    with (
        closing(stand_in_server.Server(None)) as backend,
        served_in_process("big", base_url=backend.url, key="front-key", max_n=2, max_body_bytes=9_000) as client,
    ):
        client.backend = backend
        yield client


def test_the_checks_come_before_the_backend(front, tmp_path):
    front.backend.reply = lambda _: "red"
    front.backend.bodies.clear()
    path = vision.draw(tmp_path / "private.png", 0, (8, 8))
    refused = [
        (HELLO | {"model": "other"}, 404),
        (HELLO | {"n": 3}, 400),
        (HELLO | {"max_tokens": 10**6}, 400),
        (HELLO | {"chat_template": "{{ 7 * 7 }}"}, 400),
        (HELLO | {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, 400),
        (HELLO | {"grammar": 'root ::= "a"'}, 400),
        ({"messages": user("a" * 9_000)}, 413),
        ({"messages": image_chat(f"{front.backend.url}/private.png")}, 400),
        ({"messages": image_chat(str(path))}, 400),
        ({"messages": user([{"type": "video_url", "video_url": {"url": f"{front.backend.url}/a.mp4"}}])}, 400),
        (HELLO | {"tools": [{"type": "mcp", "server_url": front.backend.url}]}, 400),
        (HELLO | {"tools": [{"type": "code_interpreter", "name": "python"}]}, 400),
    ]
    for body, status in refused:
        assert front.post(CHAT, body).status_code == status, body
    assert front.post(CHAT, HELLO, Authorization="Bearer wrong").status_code == 401
    assert front.backend.bodies == []

    assert front.message("big", image_chat(data_url(path)))["content"] == "red"
    assert "data:image/png" in json.dumps(front.backend.bodies)
    assert "front-key" not in "".join(front.backend.headers)


def test_a_stream_is_passed_on_in_its_pieces_with_the_requests_settings(front):
    front.backend.reply = lambda _: event_stream("red", " cat", " runs")
    settings = {"max_tokens": 7, "temperature": 0.5, "top_p": 0.9, "seed": 5, "stop": ["END"]}
    deltas = front.complete_by_stream("big", user("why"), **settings)["deltas"]
    assert [delta["content"] for delta in deltas if delta.get("content")] == ["red", " cat", " runs"]
    assert front.backend.bodies[-1].items() >= (settings | {"stream": True}).items()


def test_reasoning_without_an_opening_tag_does_not_cost_a_stream_its_answer(front):
    front.backend.reply = lambda _: event_stream("one", " two", "</th", "ink>", "red", " cat")
    message = front.complete_by_stream("big", user("why"))["choices"][0]["message"]
    assert essentials(message) == ("one two</think>red cat", "", [])


def test_a_stream_that_breaks_off_raises_an_error_in_the_client(front):
    front.backend.reply = lambda _: event_stream("red", " cat", finish_reason=None)
    with pytest.raises(openai.APIError) as raised:
        front.complete_by_stream("big", user("why"))
    assert raised.value.code == "backend_failed"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "error"), [(500, (502, "backend_failed", None)), (400, (400, "invalid_value", "messages"))]
)
def test_the_backends_error_is_passed_on_without_a_retry(front, status, error, stream):
    front.backend.reply = lambda _: stand_in_server.error(status, "no")
    front.backend.bodies.clear()
    assert error_of(front.post(CHAT, HELLO | {"stream": stream})) == error
    assert len(front.backend.bodies) == 1


def test_a_dead_backend_gives_502(serve):
    backend = serve(lambda _: "red")
    with served_in_process("big", base_url=backend.url) as server:
        backend.close()
        for route, body in [(CHAT, HELLO), (CHAT, HELLO | {"stream": True}), ("/predict", {"rows": ["why"]})]:
            assert error_of(server.post(route, body)) == (502, "backend_failed", None)


@slow
def test_a_classifier_keeps_its_template_and_its_probability_is_null(runs, serve, cli):
    backend = serve(lambda _: "pets")
    with served_by_command(runs("classifier").folder, base_url=backend.url) as server:
        assert server.predict([{"Body": "cat"}]) == [{"answer": "pets", "probability": None}]
        assert server.message("classifier", user("cat"))["probability"] is None
    assert [body["messages"] for body in backend.bodies] == 2 * [user("Ticket: cat\nWhich team?")]

    settings = {"base_url": backend.url, "min_probability": 0.5, "port": 0}
    assert "--min_probability" in cli("serve", runs("classifier").folder, status=2, **settings)


@slow
def test_in_front_of_another_recipes_serve_the_replies_are_the_same(server, runs):
    image = data_url(runs("images").rows_file.parent / tiny.read_rows(runs("images").rows_file)[0]["images"][0])
    requests = [
        ("classifier", user("river red river"), {}),
        ("chat", user("red cat"), {}),
        ("tools", user("dog"), {}),
        ("tools", user("why"), {"stop": "END"}),
        ("tools", user("cat"), {"tool_choice": "none", "max_completion_tokens": 1}),
        ("images", image_chat(image), {}),
    ]

    def summary(completion):
        [choice] = completion["choices"]
        probability = round(choice["message"].get("probability", -1), 4)
        return essentials(choice["message"]), probability, choice["finish_reason"], completion["usage"]["total_tokens"]

    with served_in_process("classifier", "chat", "tools", "images", base_url=server.base_url) as front:
        for name, chat, fields in requests:
            expected = summary(server.complete(name, chat, max_tokens=60, **fields))
            assert summary(front.complete(name, chat, max_tokens=60, **fields)) == expected
            assert summary(front.complete_by_stream(name, chat, max_tokens=60, **fields)) == expected
        rows = [{"Body": "cat runs cat"}, "three one three"]
        assert front.predict(rows, "classifier") == [
            pytest.approx(result, abs=1e-5) for result in server.predict(rows, "classifier")
        ]


@slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_reaches_the_backend(untrained, stream):
    untrained.jobs.clear()
    model = untrained.models[untrained.name]
    front_settings = {"base_url": untrained.base_url, "max_new_tokens": 200}
    with served_in_process(untrained.name, **front_settings) as front, Passes(model, hold_at=5) as passes:
        with front.send_without_waiting(CHAT, HELLO | {"stream": stream}):
            passes.wait_until_held()
        wait_until(lambda: front.jobs[0].ticket.is_cancelled)
        # The front notices at the next piece of text. Meanwhile, the backend is kept from finishing its answer.
        with Passes(model, hold_at=50):
            passes.release()
            wait_until(lambda: untrained.jobs[0].ticket.is_cancelled)
            assert len(passes.ids) < 60
