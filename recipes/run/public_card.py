"""Remove the user's private text from a model card before it is pushed to the hub.

The card is edited line by line, and isn't rendered again, so that whatever the user has added to it is kept. The
patterns here therefore depend on the wording of the templates, card_*.md. They must also keep matching the cards that
earlier releases wrote, since `recipes push` uploads those too.
"""

import ast
import re
import shlex

from huggingface_hub import ModelCard

# All that stands between these two lines is private. If the second has been deleted, the rest of the card is.
PRIVATE_START = "<!-- private: a public repository doesn't get this part -->"
PRIVATE_END = "<!-- end of the private part -->"
_PRIVATE_PART = re.compile(rf"(?ms)^{re.escape(PRIVATE_START)}.*?(^{re.escape(PRIVATE_END)}\n*|\Z)")

# Parts of the Python snippets.
_EXAMPLE_LINE = re.compile(r"(?m)^(?P<variable>example_row|example_prompt) = .*$")
_SYSTEM_PROMPT_LINE = re.compile(r"(?m)^system_prompt = .*$")
_MODEL_NAME_ASSIGNMENT = re.compile(r"(?m)^name = .*(?=  # the hub id)")
_CHAT_TEMPLATE_KWARGS = re.compile(r", \*\*\{.*\}(?=\)\.to)")
# The title may be the output folder's name. Earlier releases put the prompt template into a comment in the snippet.
_TITLE_OR_PROMPT_TEMPLATE_LINE = re.compile(r"(?m)^# (`.*`|Its prompts were written as: .*)\n")

# The base model in the opening sentence, and the data in a row of the data table or of the test scores.
_BASE_MODEL_NAME = re.compile(r"(?P<before>starting from [a-z ]+ )(?P<name>`.*`)")
_DATA_SOURCE_NAME = re.compile(r"(?m)^(?P<before>\| (?:train|eval) \| )(?P<name>`.*`)")
_TEST_DATA_NAME = re.compile(r"(?m)^(?P<before>\| )(?P<name>`.*?`)(?= +\| +[\d,]+ +\|)")

# The command that reproduces the run. It has one flag a line, and the paragraph after it starts with "Local files".
_COMMAND_BLOCK = re.compile(
    r"(?ms)^(?P<fence>`{3,}bash\n)"
    r"(?P<program>(?:recipes|torchrun|python) [^\n]*?) \\\n"
    r"  (?P<flags>--.*?)\n"
    r"(?=`{3,}\n\nLocal files)"
)
_FLAG_WITH_PUBLIC_VALUE = re.compile(r"--(dtype|optim|attn_implementation|lora_\w+|bnb_\w+|\w+_(type|strategy|mode))")
_NUMBER_OR_BOOLEAN = re.compile(r"-?[\d.]+(e-?\d+)?|true|false")


def redact_card(card: str, repo_id: str, shares_private_text: bool, shares_system_prompt: bool) -> str:
    """Return the text of a model card without the system prompt and the other private text, unless they are shared."""
    card = card.replace("\r\n", "\n")
    if not shares_system_prompt:
        card = _SYSTEM_PROMPT_LINE.sub('system_prompt = "..."  # not published', card)
    if shares_private_text:
        return card

    hub_ids = _hub_ids_in_metadata(card)
    # The command comes first, because a prompt template in it may have lines that look like any of the other parts.
    card = _COMMAND_BLOCK.sub(lambda match: _redact_command(match, hub_ids), card)
    card = _PRIVATE_PART.sub("", card)
    card = _EXAMPLE_LINE.sub(r'\g<variable> = "Your prompt"', card)
    card = _TITLE_OR_PROMPT_TEMPLATE_LINE.sub("", card)
    card = _MODEL_NAME_ASSIGNMENT.sub(f'name = "{repo_id}"', card)
    card = _BASE_MODEL_NAME.sub(lambda match: _redact_local_name(match, hub_ids), card)
    card = _DATA_SOURCE_NAME.sub(lambda match: _redact_local_name(match, hub_ids), card)
    card = _TEST_DATA_NAME.sub(lambda match: _redact_local_name(match, hub_ids), card)
    return _CHAT_TEMPLATE_KWARGS.sub(_redact_chat_template_kwargs, card)


def _hub_ids_in_metadata(card: str) -> list[str | None]:
    """Return the base model and the datasets in a card's metadata, which names them only if they are on the hub."""
    metadata = ModelCard(card, ignore_metadata_errors=True).data
    datasets = metadata.get("datasets") or ()
    return [metadata.get("base_model"), *datasets]


def _redact_command(match: re.Match[str], hub_ids: list[str | None]) -> str:
    """Return the card's matched shell command, with "..." in place of each flag's value that may be private."""
    words = shlex.split(match["flags"].replace(" \\\n", " "))
    lines = [match["program"]]
    flag = None
    for word in words:
        if re.fullmatch(r"--\w+", word):
            flag = word
            lines.append(flag)
        elif flag:
            is_public = word in hub_ids or _FLAG_WITH_PUBLIC_VALUE.fullmatch(flag) or _NUMBER_OR_BOOLEAN.fullmatch(word)
            shown_value = shlex.quote(word) if is_public else "..."
            lines[-1] += f" {shown_value}"
    return match["fence"] + " \\\n  ".join(lines) + "\n"


def _redact_local_name(match: re.Match[str], hub_ids: list[str | None]) -> str:
    """Return the matched mention of a model or dataset, with "(not published)" for a name that isn't on the hub."""
    name = match["name"].strip("` ")
    name = name.partition(" (")[0]  # A dataset's name may be followed by its split, in brackets.
    if name in hub_ids:
        return match[0]
    return f"{match['before']}(not published)"


def _redact_chat_template_kwargs(match: re.Match[str]) -> str:
    """Return the snippet's matched `, **{...}` argument if it has only numbers and switches, and otherwise ""."""
    argument = match[0]
    try:
        kwargs = ast.literal_eval(argument.removeprefix(", **"))
    except (ValueError, SyntaxError):
        return ""
    has_no_text = isinstance(kwargs, dict) and all(isinstance(value, int | float | None) for value in kwargs.values())
    return argument if has_no_text else ""
