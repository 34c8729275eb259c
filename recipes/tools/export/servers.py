"""Start llama-server or Ollama with an export, ask it as a client would, and find out which tokens the model got.

with ollama("ollama", Path("/models/export/Modelfile"), bos_ids=[]) as ask:
    reply = ask([{"role": "user", "content": "Hi"}], max_new_tokens=8)
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from recipes.data.types import Message
from recipes.inference.served_model import as_sent, served_answer
from recipes.tools.export.programs import HOST, Server, free_port, run_program, serving
from trainers.models.portable import JsonObject
from trainers.runtime.errors import RunFailure

_OLLAMA_MODEL_NAME = "export"


class Reply(NamedTuple):
    """A server's greedy answer to a chat, and the prompt that it made of the chat."""

    prompt_ids: list[int]  # These come from extra requests, because a chat's reply has no tokens.
    prompt_length: int  # This is the server's own count for the chat request.
    answer: str
    stopped: bool  # True means that an end token ended the answer, and False that the length limit did.
    stops_if_forced: bool | None = None  # Whether it stops when made to write the end token. None for Ollama.
    calls: Sequence[JsonObject] = ()  # Each tool call has a "name" and "arguments".


class Ask(Protocol):
    """A function that sends a chat to a running server."""

    def __call__(self, chat: list[Message], max_new_tokens: int, tools: list[dict] | None = None) -> Reply: ...


@contextmanager
def llama_server(program: str, gguf: Path, end_token_id: int, context_length: int) -> Iterator[Ask]:
    """Serve a GGUF file with llama-server during the block, and yield a function that asks it."""
    port = free_port()
    command: list[str | Path] = [program, "--model", gguf, "--host", HOST, "--port", str(port), "--offline", "--jinja"]
    command += ["--ctx-size", str(context_length)]
    command += ["--reasoning-format", "none"]  # This leaves any reasoning in the answer, as transformers does.
    with serving(command, gguf.parent, port, "/health") as server:
        yield partial(_ask_llama_server, server, end_token_id)


@contextmanager
def ollama(program: str, modelfile: Path, bos_ids: list[int]) -> Iterator[Ask]:
    """Serve a Modelfile with Ollama during the block, and yield a function that asks it.

    `bos_ids` are the tokens that Ollama adds at the start of each prompt.
    """
    folder = modelfile.parent
    port = free_port()
    # This Ollama has its own home and model store, so that the user's stay unchanged.
    home = folder / "ollama"
    home.mkdir(exist_ok=True)
    environment = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"{HOST}:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "NO_PROXY": HOST,
    }
    with serving([program, "serve"], folder, port, "/api/version", **environment) as server:
        run_program([program, "create", _OLLAMA_MODEL_NAME, "--file", modelfile], folder, **environment)
        yield partial(_ask_ollama, server, bos_ids)


def _ask_llama_server(
    server: Server, end_token_id: int, chat: list[Message], max_new_tokens: int, tools: list[dict] | None = None
) -> Reply:
    """Return llama-server's reply, with the prompt's tokens and with a test of whether the end token stops it."""
    question: JsonObject = {"messages": [as_sent(message) for message in chat]}
    if tools:
        question["tools"] = tools
    prompt = server.request("/apply-template", question)["prompt"]
    prompt_ids = server.request("/tokenize", {"content": prompt, "add_special": True})["tokens"]

    body = question | {"max_tokens": max_new_tokens, "temperature": 0, "cache_prompt": False}
    completion = server.request("/v1/chat/completions", body)
    choice = completion["choices"][0]

    # The bias makes the model write the end token at once, so a server that stops at it writes only one token.
    forcing = {"max_tokens": 3, "logit_bias": [[end_token_id, 1000]]}
    forced_completion = server.request("/v1/chat/completions", body | forcing)
    return Reply(
        prompt_ids=prompt_ids,
        prompt_length=completion["usage"]["prompt_tokens"],
        answer=choice["message"]["content"] or "",
        stopped=choice["finish_reason"] != "length",
        stops_if_forced=forced_completion["usage"]["completion_tokens"] <= 1,
        calls=[call["function"] for call in served_answer(choice).tool_calls],
    )


def _ask_ollama(
    server: Server, bos_ids: list[int], chat: list[Message], max_new_tokens: int, tools: list[dict] | None = None
) -> Reply:
    """Return Ollama's reply, with the prompt's tokens."""
    body = _ollama_body(max_new_tokens) | {"messages": chat, "tools": tools}
    rendered = server.request("/api/chat", body | {"_debug_render_only": True})
    if "_debug_info" not in rendered:
        raise RunFailure("This Ollama is too old to show its prompt. Upgrade it, or pass --check false.")
    reply = server.request("/api/chat", body)
    token_ids = bos_ids + _ollama_token_ids(server, rendered["_debug_info"]["rendered_template"])

    prompt_length = reply.get("prompt_eval_count")
    if prompt_length is None:
        # Ollama breaks off an answer that keeps repeating one token, and then reports no counts.
        prompt_length = server.request("/api/chat", body | _ollama_body(max_new_tokens=1))["prompt_eval_count"]

    message = reply["message"]
    answer = message["content"]
    if message.get("thinking"):
        answer = f"<think>\n{message['thinking']}</think>\n\n{answer}"
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return Reply(
        prompt_ids=token_ids[:prompt_length],
        prompt_length=prompt_length,
        answer=answer,
        stopped=reply.get("done_reason") == "stop",
        calls=[{"name": function["name"], "arguments": function["arguments"]} for function in functions],
    )


def _ollama_token_ids(server: Server, prompt: str) -> list[int]:
    """Return Ollama's tokens for a prompt, without BOS, and followed by those of any answer.

    Ollama has no endpoint that tokenises. Only the deprecated `context` field of /api/generate has token ids.
    """
    body = _ollama_body(max_new_tokens=1) | {"prompt": prompt, "template": "{{ .Prompt }}"}
    body["options"]["stop"] = [""]  # This keeps the answer empty, so that it can't merge with the prompt's last token.
    return server.request("/api/generate", body).get("context", [])


def _ollama_body(max_new_tokens: int) -> JsonObject:
    return {"model": _OLLAMA_MODEL_NAME, "stream": False, "options": {"num_predict": max_new_tokens}}
