r"""The Jinja preamble that adds support for tools to a chat template that has none.

The preamble is put in front of the model's own template. It rewrites tool definitions, calls and results as ordinary
turns, and leaves chats without tools unchanged:

    system      Tools:\n{"name": "add", ...}
    assistant   <tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>
    user        <tool_response>\n5\n</tool_response>

These texts determine the tokens that models are trained on, and are saved in those models' templates.
"""

# This part lists the tools in the system prompt. `jinja_for_tool_list` fills in the two names in capitals.
_TOOL_LIST = r"""{%- if tools %}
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
_CALL_INSTRUCTIONS = r"""To call a tool, write <tool_call>{"name": ..., "arguments": ...}</tool_call>\n\n"""
_LIST_AS_SYSTEM_TURN = "[{'role': 'system', 'content': listing.text}] + messages"
_LIST_IN_FIRST_TURN = r"[{'role': 'user', 'content': listing.text + '\n\n' + messages[0]['content']}] + messages[1:]"

# This part rewrites each tool call as an assistant's text, and each run of results as one user turn.
JINJA_FOR_CALLS_AND_RESULTS = r"""{%- set plain = namespace(turns=[], text='') %}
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

# This part writes nothing. It marks where the preamble ends, so that the model's own template can be found again.
END_OF_PREAMBLE = "{{- '' }}{# The model's own template follows. #}{{ '' }}"


def jinja_for_tool_list(has_system_role: bool, explains_calls: bool) -> str:
    """Return Jinja source that adds the list of tools to a chat's system prompt.

    A chat without a system prompt gets one, or if the template has no system role, the list starts its first turn.
    With `explains_calls`, the list is preceded by a sentence that tells the model how to write a call.
    """
    without_system_prompt = _LIST_AS_SYSTEM_TURN if has_system_role else _LIST_IN_FIRST_TURN
    instructions = _CALL_INSTRUCTIONS if explains_calls else ""
    return _TOOL_LIST.replace("WITHOUT_SYSTEM_PROMPT", without_system_prompt).replace("HOW_TO_CALL", instructions)
