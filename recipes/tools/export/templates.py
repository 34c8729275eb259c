"""Write the chat templates that make a server prompt a model as it was trained.

llama.cpp runs Jinja, so it gets the model's own template, after a few statements that set the values from training.

Ollama runs only Go templates. Its template is put together from what the model's template writes around each turn,
which is found by rendering chats of placeholders:

    <|im_start|>user\\n  ZQXturnXQZ  <|im_end|>\\n<|im_start|>assistant\\n
    before the turn                 after the turn
"""

import json
import re

from recipes.data.formats.prompts import Prompts
from recipes.data.render.template import ChatTemplate
from recipes.data.render.tools import PROBE_TOOLS, split_tool_preamble, template_supports_tools
from recipes.data.types import new_turn
from recipes.inference.local import LocalModel
from recipes.tools.export.go_template import if_else
from recipes.tools.export.ollama_tools import (
    SYSTEM_PLACEHOLDER,
    call_start_hint,
    literal_with_system_prompt,
    tool_chat_template,
)
from trainers.models.endings import stop_tokens
from trainers.runtime.errors import Refusal

# This is Ollama's default, in tokens. A model's full context can take tens of gigabytes.
DEFAULT_CONTEXT_LENGTH = 4096
_TURN_PLACEHOLDER = "ZQXturnXQZ"
_CONTENT = "{{ .Content }}"
# If a template takes only lists of parts, `load_tokenizer` extends it with this expression, so that it takes strings
# too. llama.cpp's Jinja has no `dict` function, so it gets a literal instead.
_TURN_WITH_PARTS = "dict(m, content=[{'type': 'text', 'text': m.content}])"
_TURN_WITH_PARTS_FOR_LLAMA_CPP = "{'role': m.role, 'content': [{'type': 'text', 'text': m.content}]}"


def context_size(model: LocalModel, prompts: list[str]) -> int:
    """Return the context length to serve with: the default, plus the longest prompt if that takes much of it."""
    # The prompt "a" measures the system prompt, which comes with every request.
    longest = max(len(model.prompt_ids([new_turn("user", text)])) for text in ("a", *prompts))
    if longest < DEFAULT_CONTEXT_LENGTH // 4:
        return DEFAULT_CONTEXT_LENGTH
    return min(longest + DEFAULT_CONTEXT_LENGTH, model.positions)


def jinja_template(model: LocalModel, needs_tools: bool = False) -> str:
    """Return the template for llama.cpp, with the system prompt, the template arguments and the date built in."""
    if model.trained_as != "chat":
        return _jinja_for_plain_prompts(model)

    template = model.format(Prompts).renderer.template
    # In the GGUF file, EOS is the token that ends a turn. The template may need the tokenizer's original EOS.
    variables = {"eos_token": model.tokenizer.eos_token, **template.kwargs}
    statements = [f"set {name} = {_jinja_literal(value)}" for name, value in variables.items()]
    if model.system_prompt:
        system_turn = _jinja_literal(new_turn("system", model.system_prompt))
        statements += ["if messages[0]['role'] != 'system'", f"set messages = [{system_turn}] + messages", "endif"]
    if not template.supports_system_role:
        joined_turn = "{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}"
        statements += ["if messages[0]['role'] == 'system'", f"set messages = [{joined_turn}] + messages[2:]", "endif"]
    preamble = "".join("{% " + statement + " %}" for statement in statements)

    source = _jinja_source(model, template, needs_tools)
    # llama.cpp defines these two names with today's date, so they are renamed.
    for name in {"strftime_now", "date_string"} - variables.keys():
        source = source.replace(name, f"trained_{name}")
    # Without the empty expression, Jinja would trim a newline at the start of the source.
    return preamble + "{{ '' }}" + source


def modelfile(
    model: LocalModel, gguf_names: list[str], adds_bos: bool, context_length: int, needs_tools: bool = False
) -> str:
    """Return the text of the Modelfile for Ollama.

    `gguf_names` are the model's file and any projector. `adds_bos` says whether the server adds BOS to each prompt.
    """
    added_by_server = model.tokenizer.bos_token if adds_bos else ""
    lines = [f"FROM ./{name}" for name in gguf_names]
    lines.append(f'TEMPLATE """{_go_template(model, added_by_server, needs_tools)}"""')
    # A system prompt that can't be written here still applies, because the template has it too.
    if model.system_prompt and _survives_modelfile_parser(model.system_prompt):
        lines.append(f'SYSTEM """{model.system_prompt}"""')
    for token in stop_tokens(model.tokenizer):
        if not re.search(r'["\s]', token):
            lines.append(f'PARAMETER stop "{token}"')
    if context_length > DEFAULT_CONTEXT_LENGTH:
        lines.append(f"PARAMETER num_ctx {context_length}")
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def _jinja_source(model: LocalModel, template: ChatTemplate, needs_tools: bool) -> str:
    """Return the model's own chat template as a single Jinja source, extended for tools if it needs that."""
    source = template.source(has_tool_turns=needs_tools)
    has_several_templates = isinstance(model.tokenizer.chat_template, dict)
    if has_several_templates and template.source(PROBE_TOOLS) != template.source(has_tool_turns=True):
        source = "{% if tools %}" + template.source(PROBE_TOOLS) + "{% else %}" + source + "{% endif %}"

    tool_preamble, _ = split_tool_preamble(source)
    if tool_preamble:
        # llama.cpp recognises some templates by a piece of their text, and then expects that model's kind of tool call.
        # The extended template writes another kind, and the added space stops it from being recognised.
        source = source.replace("{{'", "{{ '")
    return source.replace(_TURN_WITH_PARTS, _TURN_WITH_PARTS_FOR_LLAMA_CPP)


def _jinja_for_plain_prompts(model: LocalModel) -> str:
    """Return the template for a model that wasn't trained on chats. It writes the system prompt and the last turn."""
    default_opening, ending = _texts_around_turns(model, turn_count=1, has_system=False)
    prompt_with_system = _render_placeholders(model, turn_count=1, has_system=True)
    before_system, after_system, _ = re.split(f"{SYSTEM_PLACEHOLDER}|{_TURN_PLACEHOLDER}", prompt_with_system)

    system_opening = f"{_jinja_literal(before_system)} + messages[0]['content'] + {_jinja_literal(after_system)}"
    opening = f"({system_opening}) if messages[0]['role'] == 'system' else {_jinja_literal(default_opening)}"
    return "{{ " + opening + " }}{{ messages[-1]['content'] + " + _jinja_literal(ending) + " }}"


def _jinja_literal(value: object) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _go_template(model: LocalModel, added_by_server: str, needs_tools: bool) -> str:
    """Return Ollama's template. It supports tools if it can, and is refused if it can't and `needs_tools` is set."""
    without_tools = if_else(
        ".System",
        _go_chat_template(model, has_system=True, added_by_server=added_by_server),
        _go_chat_template(model, has_system=False, added_by_server=added_by_server),
    )
    supports_tools = model.trained_as == "chat" and template_supports_tools(model.tokenizer)
    if not needs_tools and not supports_tools:
        return without_tools

    with_system = tool_chat_template(model, has_system=True, added_by_server=added_by_server)
    without_system = tool_chat_template(model, has_system=False, added_by_server=added_by_server)
    if with_system and without_system:
        with_tools = if_else(".System", with_system, without_system)
        return call_start_hint(model) + if_else(".Tools", with_tools, without_tools)
    if needs_tools:
        raise Refusal(
            "This chat template writes tools or calls in a form that a Modelfile can't express. Use --format gguf."
        )
    return without_tools


def _go_chat_template(model: LocalModel, has_system: bool, added_by_server: str) -> str:
    """Return the Go template for chats without tools, either for requests with a system prompt or for those without."""
    text = literal_with_system_prompt

    def opening_text(opening: str) -> str:
        return text(opening.removeprefix(added_by_server))

    before_only_turn, after_only_turn = _texts_around_turns(model, turn_count=1, has_system=has_system)
    if model.trained_as != "chat":
        prompt = opening_text(before_only_turn) + _CONTENT + text(after_only_turn)
        return _loop_over_turns(user_turn=if_else("$last", prompt), assistant_turn="")

    # Some templates treat the first or the last user's turn specially, so the sample chat has a third between them.
    texts = _texts_around_turns(model, turn_count=5, has_system=has_system)
    before_first, before_answer, before_middle, _, before_last, after_last = texts
    if_first_turn = if_else("$last", opening_text(before_only_turn), opening_text(before_first))
    if_later_turn = if_else("$last", text(before_last), text(before_middle))
    ending = if_else("$first", text(after_only_turn), text(after_last))
    user_turn = if_else("$first", if_first_turn, if_later_turn) + _CONTENT + if_else("$last", ending)

    # Ollama drops the first turns of a long chat, which may then start with an answer. If the model's template doesn't
    # allow that, the answer is skipped.
    first_answer = ""
    before_first_answer = _text_before_first_answer(model, has_system)
    if before_first_answer is not None:
        first_answer = opening_text(before_first_answer) + _CONTENT + "{{ $first = false }}"
    assistant_turn = if_else("$first", first_answer, text(before_answer) + _CONTENT)
    return _loop_over_turns(user_turn, assistant_turn)


def _loop_over_turns(user_turn: str, assistant_turn: str) -> str:
    """Return a Go loop that writes each message with the source for its role, which may use `$first` and `$last`."""
    if_assistant = if_else('eq .Role "assistant"', assistant_turn)
    turn = if_else('eq .Role "user"', user_turn + "{{ $first = false }}", if_assistant)
    set_last = "{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    return "{{ $first := true }}{{ range $i, $_ := $.Messages }}" + set_last + turn + "{{ end }}"


def _survives_modelfile_parser(text: str) -> bool:
    """Return whether Ollama would read the text back unchanged from between a Modelfile's triple quotes."""
    has_plain_ends = text == text.strip(' \t\n"')
    is_printable = re.sub("[\n\t]", "", text).isprintable()
    return has_plain_ends and is_printable and '"""' not in text


def _render_placeholders(model: LocalModel, turn_count: int, has_system: bool) -> str:
    """Return the prompt for a chat of placeholders, in which the user and the assistant take turns."""
    chat = [new_turn("system", SYSTEM_PLACEHOLDER)] if has_system else []
    for index in range(turn_count):
        chat.append(new_turn("assistant" if index % 2 else "user", _TURN_PLACEHOLDER))
    return model.prompt_text(chat)


def _texts_around_turns(model: LocalModel, turn_count: int, has_system: bool) -> list[str]:
    """Return what the model's template writes before each of that many turns, and then what it writes after them."""
    texts = _render_placeholders(model, turn_count, has_system).split(_TURN_PLACEHOLDER)
    if len(texts) != turn_count + 1:
        raise Refusal("This chat template drops or repeats turns, which a Modelfile can't express. Use --format gguf.")
    return texts


def _text_before_first_answer(model: LocalModel, has_system: bool) -> str | None:
    """Return how a chat opens if its first turn is an answer, or None if the model's template doesn't allow that."""
    chat = [new_turn("system", SYSTEM_PLACEHOLDER)] if has_system else []
    chat += [new_turn("assistant", _TURN_PLACEHOLDER), new_turn("user", _TURN_PLACEHOLDER)]
    try:
        texts = model.prompt_text(chat).split(_TURN_PLACEHOLDER)
    except Refusal:
        return None
    return texts[0] if len(texts) == 3 else None
