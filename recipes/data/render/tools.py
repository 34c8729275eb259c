"""Give a chat template a place for tools, and find out how its calls are read back.

The lines that are put before the template turn tools, calls and results into plain turns, and leave other chats alone:

    system      Tools:\\n{"name": "add", ...}
    assistant   <tool_call>\\n{"name": "add", "arguments": {"a": 2}}\\n</tool_call>
    user        <tool_response>\\n5\\n</tool_response>
"""

from __future__ import annotations

import copy
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from recipes.data.types import Message
from trainers.models.endings import PLACEHOLDER, QUESTION, TEMPLATE_ERRORS, calling, stop_tokens, turn_ending
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "ZQXresult"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "?"}}}
TOOLS = [{"type": "function", "function": {"name": PLACEHOLDER, "description": "ZQXtool", "parameters": _PARAMETERS}}]

_HOW_TO_CALL = r"""To call a tool, write <tool_call>{"name": ..., "arguments": ...}</tool_call>\n\n"""
_LISTING = r"""{%- if tools %}
    {%- set listing = namespace(text='HOW_TO_CALLTools:') %}
    {%- for tool in tools %}
        {%- set listing.text = listing.text + '\n' + ((tool['function'] or tool) | tojson) %}
    {%- endfor %}
    {%- if messages[0]['role'] == 'system' %}
        {%- set first = {'role': 'system', 'content': messages[0]['content'] + '\n\n' + listing.text} %}
        {%- set messages = [first] + messages[1:] %}
    {%- else %}
        {%- set messages = WITHOUT_SYSTEM_PROMPT %}
    {%- endif %}
{%- endif %}
"""
_AS_SYSTEM_TURN = "[{'role': 'system', 'content': listing.text}] + messages"
_IN_FIRST_TURN = r"[{'role': 'user', 'content': listing.text + '\n\n' + messages[0]['content']}] + messages[1:]"
_CALLS = r"""{%- set plain = namespace(turns=[], text='') %}
{%- for message in messages %}
    {%- if message['role'] == 'tool' %}
        {%- set plain.text = '<tool_response>\n' ~ message['content'] ~ '\n</tool_response>' %}
        {%- if not loop.first and messages[loop.index0 - 1]['role'] == 'tool' %}
            {%- set plain.text = plain.turns[-1]['content'] + '\n' + plain.text %}
            {%- set plain.turns = plain.turns[:-1] %}
        {%- endif %}
        {%- set plain.turns = plain.turns + [{'role': 'user', 'content': plain.text}] %}
    {%- elif message['tool_calls'] %}
        {%- set plain.text = message['content'] or '' %}
        {%- for call in message['tool_calls'] %}
            {%- set name = call['function']['name'] | tojson %}
            {%- set arguments = (call['function']['arguments'] or {}) | tojson %}
            {%- set plain.text = plain.text + ('\n' if plain.text else '') + '<tool_call>\n{"name": ' + name %}
            {%- set plain.text = plain.text + ', "arguments": ' + arguments + '}\n</tool_call>' %}
        {%- endfor %}
        {%- set plain.turns = plain.turns + [{'role': 'assistant', 'content': plain.text}] %}
    {%- else %}
        {%- set plain.turns = plain.turns + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.turns %}
"""
_END = "{{- '' }}{# The model's own template follows. #}{{ '' }}"


def has_tool_turns(messages: list[Message]) -> bool:
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def missing_lines(tokenizer: PreTrainedTokenizerBase, source: str) -> str:
    """What `source` needs before it to list tools and write calls and results. Nothing, where it does all that."""
    chats = (_rendered(tokenizer, source, [QUESTION, call, RESULT], tools) for call, tools in _trial_calls())
    has_calls = any("ZQXvalue" in text and RESULT["content"] in text for text in chats)
    lines = "" if has_calls else _CALLS
    if "ZQXtool" not in _rendered(tokenizer, source, [QUESTION], TOOLS):
        has_system = PLACEHOLDER in _rendered(tokenizer, source, [{"role": "system", "content": PLACEHOLDER}, QUESTION])
        listing = _LISTING.replace("WITHOUT_SYSTEM_PROMPT", _AS_SYSTEM_TURN if has_system else _IN_FIRST_TURN)
        lines = listing.replace("HOW_TO_CALL", "" if has_calls else _HOW_TO_CALL) + lines
    return lines and lines + _END


def has_tool_place(tokenizer: PreTrainedTokenizerBase) -> bool:
    return not missing_lines(tokenizer, tokenizer.get_chat_template(tools=TOOLS))


def split_template(source: str) -> tuple[str, str]:
    """The lines that were put before a template, if any, and that template."""
    lines, end, own = source.rpartition(_END)
    return lines + end, own


def with_tool_place(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy whose template takes tools, and whose `parse_response` reads calls where that is possible."""
    from trl import chat_template_utils

    fitted, source = copy.copy(tokenizer), tokenizer.get_chat_template(tools=TOOLS)
    lines = missing_lines(tokenizer, source)
    if lines:
        fitted.chat_template = lines + source
    elif getattr(tokenizer, "response_template", None):
        return fitted
    with suppress(ValueError):
        return chat_template_utils.add_response_schema(fitted)
    # TRL knows a template only letter for letter. An edited one still writes calls in a form that it knows.
    known = (value for value in vars(chat_template_utils).values() if isinstance(value, dict) and "fields" in value)
    for candidate in (_tagged_calls(fitted), *known):
        fitted.response_template = candidate
        if _reads_calls(fitted):
            return fitted
    fitted.response_template = None
    return fitted


def for_tool_loop(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy for TRL's loop, which appends each result to the tokens so far."""
    from trl import chat_template_utils

    fitted = with_tool_place(tokenizer)
    lines, own = split_template(fitted.get_chat_template(tools=TOOLS))
    fitted.chat_template = lines + own
    with suppress(*TEMPLATE_ERRORS):
        if not chat_template_utils.is_chat_template_prefix_preserving(fitted):
            fitted.chat_template = own
            fitted.chat_template = lines + (chat_template_utils.get_training_chat_template(fitted) or own)
    problem = ""
    if not chat_template_utils.supports_tool_calling(fitted):
        problem = "it doesn't write a call and its result"
    elif not fitted.response_template:
        problem = "no parser is known for its calls"
    elif not chat_template_utils.is_chat_template_prefix_preserving(fitted):
        problem = "it rewrites the chat when a result is added"
    if problem:
        raise Refusal(f"TRL can't run tools with this chat template: {problem}. Pass --chat_template chatml.")
    fitted.sanitize_control_tokens = True  # a result that holds a turn marker stays text
    return fitted


def written_call(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """A prompt with tools, and what the model writes after it to call one."""
    source = tokenizer.get_chat_template(tools=TOOLS)
    asked = _rendered(tokenizer, source, [QUESTION], TOOLS, prompting=True)
    chats = (_rendered(tokenizer, source, [QUESTION, call], TOOLS) for call, _ in _trial_calls())
    called = next((text for text in chats if "ZQXvalue" in text), "")
    shared = asked
    while shared and not called.startswith(shared):  # a prompt may open a thinking block that the call doesn't have
        shared = shared[: max(shared.rfind("<"), 0)]
    return asked, called[len(shared) :]


def call_opening(tokenizer: PreTrainedTokenizerBase) -> str:
    """What shows that an answer is meant as a call: the tag before the tool's name, or else all that stands there."""
    before_name = written_call(tokenizer)[1].partition(PLACEHOLDER)[0].rpartition("</think>")[2].strip()
    tag = re.match(r"<[^<>]+>|\[[A-Z_]+\]", before_name)
    return tag[0] if tag else before_name


def _tagged_calls(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """transformers' response template for calls as they are written here."""
    question = [QUESTION | {"content": PLACEHOLDER}]
    asked = _rendered(tokenizer, tokenizer.get_chat_template(tools=TOOLS), question, prompting=True)
    ends = filter(None, [turn_ending(tokenizer)[0], *stop_tokens(tokenizer)])
    call = {"type": "function", "function": "{content}"}
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": asked.partition(PLACEHOLDER)[2] or "\n",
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
                "transform": call,
            },
            "content": {"close_pattern": rf"(?:{'|'.join(map(re.escape, ends))})\s*", "content": "text"},
        },
    }


def _reads_calls(tokenizer: PreTrainedTokenizerBase) -> bool:
    from trl import chat_template_utils

    asked, called = (tokenizer.encode(text, add_special_tokens=False) for text in written_call(tokenizer))
    calls = chat_template_utils.parse_response(tokenizer, called, asked, TOOLS).get("tool_calls", ()) if called else ()
    return [call.get("function") for call in calls] == [{"name": PLACEHOLDER, "arguments": {"a": "ZQXvalue"}}]


def _trial_calls() -> list[tuple[Message, list[dict] | None]]:
    """Some templates take the arguments as an object and others as JSON, and some write calls only beside tools."""
    return [(calling(given), tools) for given in ({"a": "ZQXvalue"}, '{"a": "ZQXvalue"}') for tools in (TOOLS, None)]


def _rendered(
    tokenizer: PreTrainedTokenizerBase, source: str, messages: list[Any], tools: Any = None, prompting: bool = False
) -> str:
    try:
        options = {"chat_template": source, "tokenize": False, "add_generation_prompt": prompting}
        return tokenizer.apply_chat_template(messages, tools=tools, **options)
    except TEMPLATE_ERRORS:
        return ""
