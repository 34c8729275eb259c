"""The templates that make a server ask a model as it was trained: Jinja for llama.cpp, and Go's for Ollama."""

import json
import re

from recipes.data.formats.prompts import Prompts
from recipes.data.render.tools import PROBE_TOOLS, split_tool_preamble, template_supports_tools
from recipes.data.types import Message, new_turn
from recipes.inference.saved_model import SavedModel
from recipes.tools.export.go_template import choice, go_text
from recipes.tools.export.ollama_tools import SYSTEM, call_hint, tool_chat
from trainers.models.endings import stop_tokens
from trainers.runtime.errors import Refusal

_TURN = "ZQXturnXQZ"
USUAL_CONTEXT = 4096  # tokens, as in Ollama; a model's own may take tens of gigabytes


def context_size(model: SavedModel, prompts: list[str]) -> int:
    """The usual room for a chat, or where the prompts take much of that, as much again beside them."""
    longest = max(len(model.prompt_ids([new_turn("user", text)])) for text in ("a", *prompts))
    return USUAL_CONTEXT if longest < USUAL_CONTEXT // 4 else min(longest + USUAL_CONTEXT, model.positions)


def jinja_template(model: SavedModel, needs_tools: bool = False) -> str:
    """The model's own, after lines that set what it was trained with. A server would know none of that."""
    if model.trained_as != "chat":
        start, end = _pieces(model, 1, has_system=False)
        before, between, _ = re.split(f"{SYSTEM}|{_TURN}", _rendered(model, 1, has_system=True))
        own = f"{_literal(before)} + messages[0]['content'] + {_literal(between)}"
        opening = f"({own}) if messages[0]['role'] == 'system' else {_literal(start)}"
        return "{{ " + opening + " }}{{ messages[-1]['content'] + " + _literal(end) + " }}"
    chat = model.format(Prompts).renderer.template
    # The file's EOS becomes the token that ends a turn, and the template may write the earlier one.
    values = {"eos_token": model.tokenizer.eos_token, **chat.kwargs}
    lines = [f"set {name} = {_literal(value)}" for name, value in values.items()]
    if model.system_prompt:
        turn = _literal(new_turn("system", model.system_prompt))
        lines += ["if messages[0]['role'] != 'system'", f"set messages = [{turn}] + messages", "endif"]
    if not chat.supports_system_role:
        joined = "{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}"
        lines += ["if messages[0]['role'] == 'system'", f"set messages = [{joined}] + messages[2:]", "endif"]
    source = chat.source(has_tool_turns=needs_tools)
    if isinstance(model.tokenizer.chat_template, dict) and chat.source(PROBE_TOOLS) != chat.source(has_tool_turns=True):
        source = "{% if tools %}" + chat.source(PROBE_TOOLS) + "{% else %}" + source + "{% endif %}"
    if split_tool_preamble(source)[0]:
        # llama.cpp knows some templates by a piece of their text, and would look for the calls that they wrote.
        source = source.replace("{{'", "{{ '")
    for name in {"strftime_now", "date_string"} - values.keys():  # llama.cpp would put today's date there
        source = source.replace(name, f"trained_{name}")
    return "".join("{% " + line + " %}" for line in lines) + "{{ '' }}" + source


def modelfile(model: SavedModel, gguf_name: str, adds_bos: bool, context: int, needs_tools: bool = False) -> str:
    """Ollama takes no Jinja. Its template is put together from what ours writes around each turn."""

    def body(has_system: bool) -> str:
        def text(piece: str, is_start: bool = False) -> str:
            piece = piece.removeprefix(model.tokenizer.bos_token) if is_start and adds_bos else piece
            return "{{ $.System }}".join(map(go_text, piece.split(SYSTEM)))

        alone, end = _pieces(model, 1, has_system)
        if model.trained_as != "chat":
            return _each_turn(choice("$last", text(alone, True) + "{{ .Content }}" + text(end), ""), "")
        start, before_answer, before_user, _, before_last, end_of_chat = _pieces(model, 5, has_system)
        first = choice("$last", text(alone, True), text(start, True))
        later = choice("$last", text(before_last), text(before_user))
        closing = choice("$last", choice("$first", text(end), text(end_of_chat)), "")
        answer = text(before_answer) + "{{ .Content }}"
        # Ollama drops a long chat's first turns, and may begin it with an answer. A template that can't passes over it.
        opening = _opening_before_answer(model, has_system)
        leading = text(opening, True) + "{{ .Content }}{{ $first = false }}" if opening is not None else ""
        return _each_turn(
            choice("$first", first, later) + "{{ .Content }}" + closing, choice("$first", leading, answer)
        )

    template = choice(".System", body(True), body(False))
    if needs_tools or (model.trained_as == "chat" and template_supports_tools(model.tokenizer)):
        leading = model.tokenizer.bos_token if adds_bos else ""
        with_system, without = (tool_chat(model, has_system, leading) for has_system in (True, False))
        if with_system and without:
            template = call_hint(model) + choice(".Tools", choice(".System", with_system, without), template)
        elif needs_tools:
            raise Refusal(
                "This chat template writes tools or calls in a form that a Modelfile can't. Use --format gguf."
            )
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    # The template holds the system prompt too, for where a Modelfile can't.
    system = model.system_prompt
    if (
        system
        and system == system.strip(' \t\n"')
        and '"""' not in system
        and re.sub("[\n\t]", "", system).isprintable()
    ):
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens(model.tokenizer) if not re.search(r'["\s]', token)]
    if context > USUAL_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def _rendered(model: SavedModel, turns: int, has_system: bool) -> str:
    roles = ("user", "assistant") * turns
    chat: list[Message] = [new_turn("system", SYSTEM)] if has_system else []
    return model.prompt_text([*chat, *(new_turn(role, _TURN) for role in roles[:turns])])


def _pieces(model: SavedModel, turns: int, has_system: bool) -> list[str]:
    """What stands before, between and after that many turns."""
    pieces = _rendered(model, turns, has_system).split(_TURN)
    if len(pieces) != turns + 1:
        raise Refusal("This chat template drops or repeats turns, which a Modelfile can't. Use --format gguf.")
    return pieces


def _opening_before_answer(model: SavedModel, has_system: bool) -> str | None:
    chat = [new_turn("system", SYSTEM)] if has_system else []
    try:
        pieces = model.prompt_text([*chat, new_turn("assistant", _TURN), new_turn("user", _TURN)]).split(_TURN)
    except Refusal:
        return None
    return pieces[0] if len(pieces) == 3 else None


def _each_turn(user: str, assistant: str) -> str:
    by_role = choice('eq .Role "user"', user + "{{ $first = false }}", choice('eq .Role "assistant"', assistant, ""))
    last = "{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    return "{{ $first := true }}{{ range $i, $_ := $.Messages }}" + last + by_role + "{{ end }}"


def _literal(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
