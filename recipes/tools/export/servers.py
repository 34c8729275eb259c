"""Start llama-server or Ollama with an export, ask it as a client would, and find out which tokens the model got.

    with llama_server_url("llama-server", files, log_folder) as base_url:
        client = OpenAI(base_url=base_url, api_key="none")

The check uses `llama_server` and `ollama` instead, which yield a `Client` that also reports the prompt's tokens.
"""

import base64
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from recipes.data.types import Message
from recipes.inference.client.messages import openai_message
from recipes.inference.client.replies import read_reply
from recipes.tools.export.files import ExportedFiles
from recipes.tools.export.programs import HOST, Server, free_port, run_program, serving
from recipes.tools.export.templates import DEFAULT_CONTEXT_LENGTH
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


class Client(Protocol):
    """Sends the check's requests to a running server."""

    def ask(self, chat: list[Message], max_new_tokens: int, tools: list[dict] | None = None) -> Reply: ...

    def prompt_length(self, text: str, png: bytes | None = None) -> int:
        """Have the model read a user's message, with an image if one is given, and return the prompt's length."""


@contextmanager
def llama_server_url(
    program: str, files: ExportedFiles, log_folder: Path, context_length: int = DEFAULT_CONTEXT_LENGTH
) -> Iterator[str]:
    """Serve an export and any projector with llama-server during the block, and yield the OpenAI API's base URL."""
    with _running_llama_server(program, files, log_folder, context_length) as server:
        yield f"{server.url}/v1"


@contextmanager
def llama_server(program: str, files: ExportedFiles, end_token_id: int, context_length: int) -> Iterator[Client]:
    """Serve an export with llama-server during the block, and yield a client for it."""
    with _running_llama_server(program, files, files.gguf.parent, context_length) as server:
        yield _LlamaServerClient(server, end_token_id)


@contextmanager
def ollama(program: str, modelfile: Path, bos_ids: list[int]) -> Iterator[Client]:
    """Serve a Modelfile with Ollama during the block, and yield a client for it.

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
        yield _OllamaClient(server, bos_ids)


def _running_llama_server(
    program: str, files: ExportedFiles, log_folder: Path, context_length: int
) -> AbstractContextManager[Server]:
    port = free_port()
    # The paths are made absolute, because the server runs in `log_folder`.
    command: list[str | Path] = [program, "--model", files.gguf.resolve()]
    if files.projector:
        command += ["--mmproj", files.projector.resolve()]
    command += ["--host", HOST, "--port", str(port), "--offline", "--jinja", "--ctx-size", str(context_length)]
    command += ["--reasoning-format", "none"]  # This leaves any reasoning in the answer, as transformers does.
    # By default, the server keeps up to 8 GiB of earlier prompts in memory. An older one ignores this variable.
    return serving(command, log_folder, port, "/health", LLAMA_ARG_CACHE_RAM="0")


@dataclass(frozen=True)
class _LlamaServerClient:
    server: Server
    end_token_id: int

    def ask(self, chat: list[Message], max_new_tokens: int, tools: list[dict] | None = None) -> Reply:
        """Return llama-server's reply, with the prompt's tokens and with a test of whether the end token stops it."""
        question: JsonObject = {"messages": [openai_message(message) for message in chat]}
        if tools:
            question["tools"] = tools
        prompt = self.server.request("/apply-template", question)["prompt"]
        prompt_ids = self.server.request("/tokenize", {"content": prompt, "add_special": True})["tokens"]

        body = question | {"max_tokens": max_new_tokens, "temperature": 0, "cache_prompt": False}
        completion = self.server.request("/v1/chat/completions", body)
        choice = completion["choices"][0]

        # The bias makes the model write the end token at once, so a server that stops at it writes only one token.
        forcing = {"max_tokens": 3, "logit_bias": [[self.end_token_id, 1000]]}
        forced_completion = self.server.request("/v1/chat/completions", body | forcing)
        return Reply(
            prompt_ids=prompt_ids,
            prompt_length=completion["usage"]["prompt_tokens"],
            answer=choice["message"]["content"] or "",
            stopped=choice["finish_reason"] != "length",
            stops_if_forced=forced_completion["usage"]["completion_tokens"] <= 1,
            calls=[call["function"] for call in read_reply(choice).tool_calls],
        )

    def prompt_length(self, text: str, png: bytes | None = None) -> int:
        parts: list[JsonObject] = [{"type": "text", "text": text}]
        if png:
            url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
        return self.server.request("/v1/chat/completions", body)["usage"]["prompt_tokens"]


@dataclass(frozen=True)
class _OllamaClient:
    server: Server
    bos_ids: list[int]

    def ask(self, chat: list[Message], max_new_tokens: int, tools: list[dict] | None = None) -> Reply:
        """Return Ollama's reply, with the prompt's tokens."""
        body = _ollama_body(max_new_tokens) | {"messages": chat, "tools": tools}
        rendered = self.server.request("/api/chat", body | {"_debug_render_only": True})
        if "_debug_info" not in rendered:
            raise RunFailure("This Ollama is too old to show its prompt. Upgrade it, or pass --check false.")
        reply = self.server.request("/api/chat", body)
        token_ids = self.bos_ids + self._token_ids(rendered["_debug_info"]["rendered_template"])

        prompt_length = reply.get("prompt_eval_count")
        if prompt_length is None:
            # Ollama breaks off an answer that keeps repeating one token, and then reports no counts.
            prompt_length = self.server.request("/api/chat", body | _ollama_body(max_new_tokens=1))["prompt_eval_count"]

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

    def prompt_length(self, text: str, png: bytes | None = None) -> int:
        images = [base64.b64encode(png).decode()] if png else []
        body = _ollama_body(max_new_tokens=1) | {"messages": [{"role": "user", "content": text, "images": images}]}
        return self.server.request("/api/chat", body)["prompt_eval_count"]

    def _token_ids(self, prompt: str) -> list[int]:
        """Return Ollama's tokens for a prompt, without BOS, and followed by those of any answer.

        Ollama has no endpoint that tokenises. Only the deprecated `context` field of /api/generate has token ids.
        """
        body: JsonObject = _ollama_body(max_new_tokens=1) | {"prompt": prompt, "template": "{{ .Prompt }}"}
        body["options"]["stop"] = [""]  # An answer's text could merge with the prompt's last token.
        return self.server.request("/api/generate", body).get("context", [])


def _ollama_body(max_new_tokens: int) -> JsonObject:
    return {"model": _OLLAMA_MODEL_NAME, "stream": False, "options": {"num_predict": max_new_tokens}}
