"""Ask llama-server or Ollama as a client would, and see which tokens the model was given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from recipes.data.types import Message
from recipes.inference.served_model import as_sent, served_answer
from recipes.tools.export.programs import free_port, run_program, serving
from trainers.runtime.errors import RunFailure


class Reply(NamedTuple):
    prompt_ids: list[int]
    prompt_length: int  # as counted for the request itself
    answer: str
    stopped: bool  # by an end token, and not at the limit
    stops_if_forced: bool | None = None  # when made to write the end token; not every server can be
    calls: Sequence[dict[str, Any]] = ()  # each with a name and arguments


class Ask(Protocol):
    def __call__(self, chat: list[Message], limit: int, tools: list[dict] | None = None) -> Reply: ...


@contextmanager
def llama_server(program: str, gguf: Path, end_id: int, context: int) -> Iterator[Ask]:
    def ask(chat: list[Message], limit: int, tools: list[dict] | None = None) -> Reply:
        asked = {"messages": list(map(as_sent, chat))} | ({"tools": tools} if tools else {})
        prompt = request("/apply-template", asked)["prompt"]
        ids = request("/tokenize", {"content": prompt, "add_special": True})["tokens"]
        body = asked | {"max_tokens": limit, "temperature": 0, "cache_prompt": False}
        reply = request("/v1/chat/completions", body)
        forced = request("/v1/chat/completions", body | {"max_tokens": 3, "logit_bias": [[end_id, 1000]]})
        choice, is_stopped = reply["choices"][0], forced["usage"]["completion_tokens"] <= 1
        answer, length = choice["message"]["content"] or "", reply["usage"]["prompt_tokens"]
        calls = [call["function"] for call in served_answer(choice).tool_calls]
        return Reply(ids, length, answer, choice["finish_reason"] != "length", is_stopped, calls)

    port = free_port()
    address = ("--host", "127.0.0.1", "--port", str(port))
    options = ("--offline", "--jinja", "--reasoning-format", "none", "--ctx-size", str(context))
    with serving([program, "--model", gguf, *address, *options], gguf.parent, port, "/health") as request:
        yield ask


@contextmanager
def ollama(program: str, modelfile: Path, start_ids: list[int]) -> Iterator[Ask]:
    """With a home and a model store of its own, so that the user's stay as they are. `start_ids` it adds itself."""

    def ask(chat: list[Message], limit: int, tools: list[dict] | None = None) -> Reply:
        body = {"model": "export", "stream": False, "options": {"num_predict": limit}}
        asked = body | {"messages": chat, "tools": tools}
        rendered = request("/api/chat", asked | {"_debug_render_only": True})
        if "_debug_info" not in rendered:
            raise RunFailure("This Ollama is too old to show its prompt. Upgrade it, or pass --check false.")
        reply = request("/api/chat", asked)
        # Only this older call returns tokens: those of the prompt and of the answer, without BOS.
        echo = {"prompt": rendered["_debug_info"]["rendered_template"], "template": "{{ .Prompt }}"}
        echo |= {"options": {"num_predict": 1, "stop": [""]}}
        ids = [*start_ids, *request("/api/generate", body | echo).get("context", [])]
        # Ollama breaks off an answer that repeats one token, and then reports no counts.
        counted = (
            reply if "prompt_eval_count" in reply else request("/api/chat", asked | {"options": {"num_predict": 1}})
        )
        length = counted["prompt_eval_count"]
        thinking, answer = reply["message"].get("thinking"), reply["message"]["content"]
        calls = reply["message"].get("tool_calls", ())
        return Reply(
            ids[:length],
            length,
            f"<think>\n{thinking}</think>\n\n{answer}" if thinking else answer,
            reply.get("done_reason") == "stop",
            calls=[{key: call["function"][key] for key in ("name", "arguments")} for call in calls],
        )

    folder, port = modelfile.parent, free_port()
    home = folder / "ollama"
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home / "models"), "HOME": str(home)}
    environment |= {"OLLAMA_NO_CLOUD": "1", "NO_PROXY": "127.0.0.1"}
    home.mkdir(exist_ok=True)
    with serving([program, "serve"], folder, port, "/api/version", **environment) as request:
        run_program([program, "create", "export", "--file", modelfile], folder, **environment)
        yield ask
