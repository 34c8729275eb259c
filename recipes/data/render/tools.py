"""Make a tokenizer ready for tools: its chat template must write them, and its response template must parse calls.

What a chat template supports is found by rendering small test chats ("probing"). Whatever it lacks is supplied by a
Jinja preamble from `tool_preamble.py`, which is put in front of the template.
"""

from __future__ import annotations

import copy
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.data.render.tool_preamble import END_OF_PREAMBLE, JINJA_FOR_CALLS_AND_RESULTS, jinja_for_tool_list
from recipes.data.types import Message
from trainers.models.endings import (
    PLACEHOLDER,
    PROBE_QUESTION,
    TEMPLATE_ERRORS,
    probe_tool_call,
    stop_tokens,
    turn_ending,
)
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolSchemas = list[dict[str, Any]]
_ResponseTemplate = dict[str, Any]  # This is transformers' description of how to parse what a model has written.

# The test chats are made of these. No template writes a text that starts with ZQX by itself, so each is easy to find.
PROBE_ARGUMENT = "ZQXvalue"
PROBE_RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "ZQXresult"}
_PROBE_DESCRIPTION = "ZQXtool"
_PROBE_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}}
_PROBE_FUNCTION = {"name": PLACEHOLDER, "description": _PROBE_DESCRIPTION, "parameters": _PROBE_PARAMETERS}
PROBE_TOOLS: ToolSchemas = [{"type": "function", "function": _PROBE_FUNCTION}]

# Some templates take a call's arguments as a dict, and others as a JSON string.
_PROBE_CALLS = (probe_tool_call({"a": PROBE_ARGUMENT}), probe_tool_call(f'{{"a": "{PROBE_ARGUMENT}"}}'))
_LEADING_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")  # This matches tags such as <tool_call> and [TOOL_CALLS].


class _RenderedCall(NamedTuple):
    prompt: str  # The prompt lists the test tool.
    call: str  # The model would write this after the prompt to call that tool.


def has_tool_turns(messages: list[Message]) -> bool:
    """Return whether any message is a tool call or a tool's result."""
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


# Writing tools, calls and results.


def tool_preamble_for(tokenizer: PreTrainedTokenizerBase, source: str) -> str:
    """Return the Jinja to put before the template `source` so that it writes tools, calls and results.

    The result is "" if the template already writes all three.
    """
    writes_calls = _writes_calls_and_results(tokenizer, source)
    lists_tools = _PROBE_DESCRIPTION in _probe(tokenizer, source, [PROBE_QUESTION], PROBE_TOOLS)
    if writes_calls and lists_tools:
        return ""

    preamble = ""
    if not lists_tools:
        system_message = {"role": "system", "content": PLACEHOLDER}
        has_system_role = PLACEHOLDER in _probe(tokenizer, source, [system_message, PROBE_QUESTION])
        preamble += jinja_for_tool_list(has_system_role, explains_calls=not writes_calls)
    if not writes_calls:
        preamble += JINJA_FOR_CALLS_AND_RESULTS
    return preamble + END_OF_PREAMBLE


def template_supports_tools(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer's chat template already writes tools, calls and results."""
    source = tokenizer.get_chat_template(tools=PROBE_TOOLS)
    return not tool_preamble_for(tokenizer, source)


def split_tool_preamble(source: str) -> tuple[str, str]:
    """Split a chat template into the preamble that was added for tools ("" if none), and the model's own template."""
    preamble, end_marker, original = source.rpartition(END_OF_PREAMBLE)
    return preamble + end_marker, original


def with_tool_support(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer whose chat template supports tools, and whose `parse_response` reads tool calls.

    If no known parser can read the template's calls, the copy's `response_template` is None.
    """
    from trl import chat_template_utils

    extended = copy.copy(tokenizer)
    source = tokenizer.get_chat_template(tools=PROBE_TOOLS)
    preamble = tool_preamble_for(tokenizer, source)
    if preamble:
        extended.chat_template = preamble + source
    elif getattr(tokenizer, "response_template", None):
        return extended

    with suppress(ValueError):  # TRL raises this for a chat template that it doesn't recognise.
        return chat_template_utils.add_response_schema(extended)

    # TRL recognises a template only if it matches letter for letter, but an edited template still writes its calls
    # in a form that TRL can parse. So every response template is tried on a test call.
    for candidate in (_response_template_for_tool_call_tags(extended), *_response_templates_of_trl()):
        extended.response_template = candidate
        if _can_parse_own_calls(extended):
            return extended
    extended.response_template = None
    return extended


def tokenizer_for_tool_loop(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a copy of the tokenizer that TRL's tool-calling loop can use, or raise `Refusal` if there is none.

    That loop appends each tool result to the tokens so far, so adding a result must not change the earlier text. If
    the model's template does change it, TRL's training version of that template is used, where TRL has one.
    """
    from trl import chat_template_utils

    extended = with_tool_support(tokenizer)
    preamble, original = split_tool_preamble(extended.get_chat_template(tools=PROBE_TOOLS))
    extended.chat_template = preamble + original
    with suppress(*TEMPLATE_ERRORS):
        if not chat_template_utils.is_chat_template_prefix_preserving(extended):
            extended.chat_template = original  # TRL recognises the template only without the preamble.
            training_template = chat_template_utils.get_training_chat_template(extended)
            extended.chat_template = preamble + (training_template or original)

    problem = _why_tool_loop_cannot_run(extended)
    if problem:
        raise Refusal(f"TRL can't run tools with this chat template, because {problem}. Pass --chat_template chatml.")

    # If a tool's result spells out a special token such as <|im_end|>, that must be tokenised as ordinary text.
    extended.sanitize_control_tokens = True
    return extended


def _why_tool_loop_cannot_run(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the reason why TRL's tool-calling loop can't use the tokenizer's chat template, or None if it can."""
    from trl import chat_template_utils

    if not chat_template_utils.supports_tool_calling(tokenizer):
        return "the template doesn't write tool calls and their results"
    if not tokenizer.response_template:
        return "no parser is known for the template's tool calls"
    if not chat_template_utils.is_chat_template_prefix_preserving(tokenizer):
        return "the template rewrites the chat's earlier text when a tool's result is added"
    return None


def _writes_calls_and_results(tokenizer: PreTrainedTokenizerBase, source: str) -> bool:
    """Return whether the template `source` writes both a tool call's arguments and the tool's result."""
    for call in _PROBE_CALLS:
        for tools in (PROBE_TOOLS, None):  # Some templates write calls only if the chat also lists tools.
            text = _probe(tokenizer, source, [PROBE_QUESTION, call, PROBE_RESULT], tools)
            if PROBE_ARGUMENT in text and PROBE_RESULT["content"] in text:
                return True
    return False


# Parsing the calls that a model writes.


def call_opening(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the text that a tool call starts with, which shows that even a malformed answer was meant as a call.

    This is a tag such as <tool_call> if the template writes one, or else everything before the tool's name.
    """
    call = _render_probe_call(tokenizer).call
    before_name, _, _ = call.partition(PLACEHOLDER)
    _, _, after_reasoning = before_name.rpartition("</think>")
    start_of_call = after_reasoning.strip()
    tag = _LEADING_TAG.match(start_of_call)
    return tag[0] if tag else start_of_call


def _render_probe_call(tokenizer: PreTrainedTokenizerBase) -> _RenderedCall:
    """Return a test prompt that lists one tool, and the text that the model would write to call that tool.

    The call is "" if the chat template doesn't write calls.
    """
    source = tokenizer.get_chat_template(tools=PROBE_TOOLS)
    prompt = _probe(tokenizer, source, [PROBE_QUESTION], PROBE_TOOLS, add_generation_prompt=True)
    chats = (_probe(tokenizer, source, [PROBE_QUESTION, call], PROBE_TOOLS) for call in _PROBE_CALLS)
    chat_with_call = next((chat for chat in chats if PROBE_ARGUMENT in chat), "")

    # The prompt may open a thinking block that the finished chat lacks. Remove its last tags until the two agree.
    shared_start = prompt
    while shared_start and not chat_with_call.startswith(shared_start):
        shared_start, _, _ = shared_start.rpartition("<")
    return _RenderedCall(prompt, chat_with_call[len(shared_start) :])


def _response_template_for_tool_call_tags(tokenizer: PreTrainedTokenizerBase) -> _ResponseTemplate:
    """Return a response template that parses calls in the form that the preamble writes: JSON in <tool_call> tags."""
    source = tokenizer.get_chat_template(tools=PROBE_TOOLS)
    prompt = _probe(tokenizer, source, [PROBE_QUESTION | {"content": PLACEHOLDER}], add_generation_prompt=True)
    _, _, text_before_answer = prompt.partition(PLACEHOLDER)

    endings = [turn_ending(tokenizer).through_end_token, *stop_tokens(tokenizer)]
    any_ending = "|".join(re.escape(ending) for ending in endings if ending)
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": text_before_answer or "\n",
        "fields": {
            "reasoning_content": {
                "open_pattern": r"(?:<think>)?(?=[\s\S]*</think>)",
                "close_pattern": r"</think>\s*",
                "content": "text",
            },
            "tool_calls": {
                "open_pattern": r"\s*<tool_call>",
                "close_pattern": r"</tool_call>\s*",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close_pattern": rf"(?:{any_ending})\s*", "content": "text"},
        },
    }


def _response_templates_of_trl() -> list[_ResponseTemplate]:
    """Return all the response templates that TRL defines. Each is a module-level dict with a "fields" key."""
    from trl import chat_template_utils

    return [value for value in vars(chat_template_utils).values() if isinstance(value, dict) and "fields" in value]


def _can_parse_own_calls(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer's response template correctly parses a test call that its chat template wrote."""
    from trl import chat_template_utils

    rendered = _render_probe_call(tokenizer)
    prompt_ids = tokenizer.encode(rendered.prompt, add_special_tokens=False)
    call_ids = tokenizer.encode(rendered.call, add_special_tokens=False)
    if not call_ids:
        return False

    parsed = chat_template_utils.parse_response(tokenizer, call_ids, prompt_ids, PROBE_TOOLS)
    functions = [call.get("function") for call in parsed.get("tool_calls", ())]
    return functions == [{"name": PLACEHOLDER, "arguments": {"a": PROBE_ARGUMENT}}]


def _probe(
    tokenizer: PreTrainedTokenizerBase,
    source: str,
    messages: list[Message],
    tools: ToolSchemas | None = None,
    add_generation_prompt: bool = False,
) -> str:
    """Render a test chat with the template `source`. Return "" if the template rejects the chat."""
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except TEMPLATE_ERRORS:
        return ""
