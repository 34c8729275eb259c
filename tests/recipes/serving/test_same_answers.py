"""What was measured is what is served: every way to ask a model gives the same answers."""

import pytest

import recipes
from recipes import evaluate, generate

from support import tiny
from support.http_serving import data_url, essentials, image_chat, user

pytestmark = pytest.mark.slow
LOCAL = {"max_new_tokens": 96, "use_cpu": True}


def row_and_chat(kind, row, folder):
    """Return what a client sends for a row of the data: the row without its answer, and the same as a chat."""
    if kind == "classifier":
        return {"Body": row["Body"]}, user(row["Body"])
    if kind == "images":
        url = data_url(folder / row["images"][0])
        return {"images": [url], "prompt": row["prompt"]}, image_chat(url)
    chat = row["messages"][:1] if kind == "tools" else row["prompt"]
    return {"messages": chat}, chat


def as_message(result):
    return result | {"content": result["answer"], "reasoning_content": result.get("reasoning")}


@pytest.mark.parametrize("kind", ["classifier", "chat", "tools", "images"])
def test_every_way_to_ask_gives_the_same_answers(kind, runs, server, tmp_path):
    folder, rows_file = map(str, runs(kind))
    sent = [row_and_chat(kind, row, runs(kind).rows_file.parent) for row in tiny.read_rows(rows_file)]
    rows, chats = map(list, zip(*sent, strict=True))

    def evaluated(model, output, **settings):
        settings |= {"metrics": ["exact_match"], "keep_train_rows": True, "output_dir": str(tmp_path / output)}
        return evaluate.run(model, dataset_name=rows_file, **LOCAL, **settings)["rows"]

    model = recipes.load(folder, **LOCAL)
    results = {
        "evaluate": evaluated(folder, "local"),
        "generate": generate.run(folder, dataset_name=rows_file, **LOCAL),
        "predict": model.predict(rows),
        "/predict": server.predict(rows, kind),
        "evaluate by served name": evaluated(kind, "by-name", base_url=server.base_url),
        "evaluate by folder": evaluated(folder, "by-folder", base_url=server.base_url),
    }
    messages = {way: [as_message(result) for result in found] for way, found in results.items()} | {
        "chat": [model.chat(chat) for chat in chats],
        "completions": [server.message(kind, chat) for chat in chats],
        "streamed": [server.complete_by_stream(kind, chat)["choices"][0]["message"] for chat in chats],
    }

    answers = [essentials(message) for message in messages["evaluate"]]
    probabilities = [message.get("probability") for message in messages["evaluate"]]
    assert len(set(map(str, answers))) >= 3
    for way, found in messages.items():
        assert [essentials(message) for message in found] == answers, way
        assert [message.get("probability") for message in found] == pytest.approx(probabilities, abs=1e-5), way

    if kind == "classifier":
        assert {content for content, _, _ in answers} == {"pets", "places", "numbers"}
        assert len({round(probability, 4) for probability in probabilities}) > 3
    if kind == "chat":  # The trained system prompt matters, so a way that lost it would have been noticed.
        other = server.message(kind, [tiny.turn("system", "Be a dog."), *chats[0]])
        assert essentials(other) != answers[0]
    if kind == "tools":
        assert answers[0] == ("", "", [("look", '{"word": "cat"}')])
