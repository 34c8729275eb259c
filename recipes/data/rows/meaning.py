"""Refuse a row that can be read, but would be trained as something other than what it says.

    a chat's last question has no answer, and a column beside it may hold one     the answer would be left out
    the answer is a letter, and the choices are in no field                       "B" would be learnt by heart
    the row shows a video or an audio clip                                        the text alone would be trained
    a text is the JSON of messages or of tool calls                               its braces would be trained

Each message names the flag for either meaning. images.py does the same for pictures.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from string import ascii_uppercase

from recipes.data.rows.choices import as_choices, has_choices, without_brackets
from recipes.data.rows.columns import has_column, key_to_replace, python_lookup, with_inner_values
from recipes.data.rows.compose import ANSWER_COLUMN
from recipes.data.rows.logged_answers import is_api_response
from recipes.data.rows.messages import are_messages
from recipes.data.rows.named_columns import NamedColumns
from recipes.data.rows.remedies import columns_flag, map_advice
from recipes.data.rows.shapes import Fields
from recipes.data.rows.sides import Side, Sides
from recipes.data.rows.tool_calls import calls_in
from recipes.data.rows.values import is_blank, parsed_if_structure
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Columns, Example, Message

_ANSWER_WORDS = {
    "answer", "answers", "assistant", "chosen", "completion", "generation", "output", "reply", "response", "solution",
    "target",
}  # fmt: skip
# A column whose name ends in one of these describes its row. Any other column may hold an answer, or its choices.
_DESCRIBING_WORDS = {
    "at", "category", "count", "country", "created", "dataset", "date", "domain", "hash", "id", "ids", "idx", "index",
    "keywords", "lang", "language", "length", "license", "meta", "metadata", "model", "moderation", "ms", "score",
    "source", "split", "subset", "tags", "time", "timestamp", "title", "tokens", "topic", "topics", "ts", "turn",
    "turns", "url", "uuid", "weight",
}  # fmt: skip
_CHOICE_WORDS = {"options", "choices", "endings", "candidates"}
_NUMBERED_CHOICE = re.compile(r"(option|opt|choice|ending|candidate|sol|answer)_?\d", re.IGNORECASE)
_CLIP_WORDS = {"video", "videos", "audio", "audios", "clip", "clips", "speech", "sound"}
_CLIP_KEYS_OF_A_TURN = ("video", "videos", "audio", "audios")
_CLIP_PLACEHOLDER = re.compile(r"<(video|audio)>\n?")
_CLIP_FILE = re.compile(
    r"data:(audio|video)/|[^\n]*\.(mp4|mov|avi|mkv|webm|m4v|mpe?g|wav|mp3|flac|ogg|opus|m4a|aac)(\?\S*)?$",
    re.IGNORECASE,
)
_KEYS_THAT_LEAD_TO_MESSAGES = ("messages", "conversations", "conversation", "choices", "message", "tool_calls")


@lru_cache(maxsize=1024)
def _words(column: str) -> tuple[str, ...]:
    """Return the words of a column's name in lower case, such as "model" and "answer" for "modelAnswer"."""
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()))


# A chat without its last answer.


def refuse_unanswered_chat(example: Example, fields: Fields, named: NamedColumns) -> None:
    """Raise `BadRow` if a chat ends without an answer, and a column that isn't used may hold that answer."""
    if "messages" not in fields or "completion" in named.fields or len(example.answers) != 1:
        return
    turns = [*example.prompt, *example.answers[0]]
    if not turns or turns[-1]["role"] == "assistant":
        return

    texts_of_chat = [turn["content"] for turn in turns]
    others = fields.unused
    if "label" in fields and example.is_labelled_good is None:  # It is no verdict, but a class.
        others[fields.columns["label"]] = fields.value("label")
    candidates = [name for name, value in others.items() if _may_hold_answer(name, value, texts_of_chat)]
    if candidates:
        column = next(filter(is_named_like_answer, candidates), candidates[0])
        raise BadRow(
            f"the chat in field {fields.columns['messages']} ends without an answer, and field {column} may hold it. "
            "If it holds the last answer of every chat, pass "
            f"{columns_flag(named.given, completion=path_to_answer(column, fields.row[column]))}. If no column holds "
            f"one, pass {named.flag_for_unused(candidates)}"
        )


def is_named_like_answer(column: str) -> bool:
    return not _ANSWER_WORDS.isdisjoint(_words(column))


def path_to_answer(name: str, value: object) -> str:
    """Return a column's name, followed by the path to the first text inside it if it is a list or an object."""
    if not isinstance(value, list | dict) or not value or are_messages(value) or is_api_response(value):
        return name
    if isinstance(value, list):
        return name if calls_in(value) else path_to_answer(f"{name}.0", value[0])
    key = next((key for key in value if key in ("text", "content") or is_named_like_answer(key)), next(iter(value)))
    return path_to_answer(f"{name}.{key}", value[key])


def _may_hold_answer(name: str, value: object, texts_of_chat: list[str]) -> bool:
    """Return False for a column that is empty, describes its row, or repeats a turn, as UltraChat's `prompt` does."""
    return not (is_blank(value) or isinstance(value, bool) or _describes_row(name) or value in texts_of_chat)


def _describes_row(column: str) -> bool:
    return not _DESCRIBING_WORDS.isdisjoint(_words(column)[-1:])


# Choices that the model would never see.


def refuse_unseen_choices(source: Columns, fields: Fields, sides: Sides, named: NamedColumns) -> None:
    """Raise `BadRow` if the answer is the letter or the index of a choice that is neither shown nor trained."""
    if "choices" in fields or "choices" in named.fields:
        return
    if "completion" in fields:
        prompt, answer = sides.prompt, sides.answers[0]
    elif "messages" in fields and not sides.answers:
        prompt, answer = sides.prompt[:-1], sides.prompt[-1:]
    else:
        return
    letter = without_brackets(_text_of(answer)).upper()
    if len(letter) != 1:
        return

    others = {name: value for name, value in source.items() if name not in fields.columns.values()}
    for name, texts in _possible_choices(others, letter):
        is_shown = all(text.strip() in _text_of(prompt) for text in texts)
        if is_shown or any(map(named.is_unused, [name.partition(".")[0], *name.split("+")])):
            continue
        message = f"the answer {letter} seems to pick one of the choices in {name}, but the model would never see them."
        if isinstance(answer, str):
            flag = columns_flag(named.given, choices=name)
            message += f" To train on the text of the right choice, pass {flag}."
        if "+" in name and "prompt" in fields and not named.composer.template:
            template = _template_with_choices(fields.columns["prompt"], name.split("+"), letter.isdecimal())
            message += f" To list the choices in the prompt, pass --prompt_template {shlex.quote(template)}."
        raise BadRow(f"{message} If they are no choices, pass {named.flag_for_unused([name])}")


def _possible_choices(others: Columns, answer: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each set of choices that the answer could pick from: its name for --columns, and the choices' texts."""
    # The columns option1, option2 and so on.
    numbered_columns = [name for name in others if _NUMBERED_CHOICE.fullmatch(name)]
    if len(numbered_columns) > 1 and (answer.isdecimal() or answer in ascii_uppercase[: len(numbered_columns)]):
        yield "+".join(numbered_columns), [str(others[column] or "") for column in numbered_columns]

    # The columns A, B, C and D, or option_a, option_b and so on.
    column_by_letter = {_words(name)[-1].upper(): name for name in others if _words(name)}
    letter_columns = []
    for letter in ascii_uppercase:
        if letter not in column_by_letter:
            break
        letter_columns.append(column_by_letter[letter])
    if len(letter_columns) > 1 and answer in ascii_uppercase[: len(letter_columns)]:
        yield "+".join(letter_columns), [str(others[column] or "") for column in letter_columns]

    for name, value in with_inner_values(others):
        if _describes_row(name) or not has_choices(value):
            continue
        choices = as_choices(value, name)
        # Many rows have some list beside a small number, so an index counts only with a name such as "options".
        is_index = answer.isdecimal() and _CHOICE_WORDS.intersection(_words(name))
        if answer in choices.names or is_index:
            yield name, choices.texts


def _template_with_choices(prompt_column: str, choice_columns: list[str], are_numbered: bool) -> str:
    """Return a template that lists the choices, each after its letter or after the digit that ends its name."""
    marks = [column[-1] for column in choice_columns] if are_numbered else list(ascii_uppercase)
    lines = [f"{mark}. {{{column}}}" for mark, column in zip(marks, choice_columns, strict=False)]
    return "\\n".join([f"{{{prompt_column}}}", *lines])


# Video and audio.


def refuse_clips(fields: Fields, sides: Sides, named: NamedColumns) -> None:
    """Raise `BadRow` if a prompt comes with a video or an audio clip, since only text and images can be trained."""
    if not sides.prompt:
        return
    holders = [f"a turn's {key}" for turn in _turns_of(sides) for key in _CLIP_KEYS_OF_A_TURN if turn.get(key)]

    unused = fields.unused
    prompt = _text_of(sides.prompt) if unused else ""
    marks_a_clip = bool(_CLIP_PLACEHOLDER.search(prompt))
    marks_a_clip_or_its_frames = marks_a_clip or (IMAGE_PLACEHOLDER in prompt and "video" in unused)
    for name, value in unused.items():
        is_named_as_clip = bool(value) and bool(_CLIP_WORDS.intersection(_words(name)))
        if not (is_named_as_clip or marks_a_clip):
            continue
        # Each of the three signs may be chance, such as an HTML tag or the name of a transcript's source. Two are not.
        if (is_named_as_clip and marks_a_clip_or_its_frames) or _is_clip(value):
            holders.append(f"field {name}")

    if holders:
        raise BadRow(
            f"{holders[0]} holds video or audio, which can't be trained. For the text alone, pass "
            f"{columns_flag(named.given, clips='')}"
        )


def without_clips(sides: Sides) -> Sides:
    """Return the sides without the marks for a video or an audio clip in the user's text."""
    if isinstance(sides.prompt, str):
        return replace(sides, prompt=_CLIP_PLACEHOLDER.sub("", sides.prompt))
    prompt = []
    for turn in sides.prompt:
        turn = {key: value for key, value in turn.items() if key not in _CLIP_KEYS_OF_A_TURN}
        if turn["role"] == "user":
            turn["content"] = _CLIP_PLACEHOLDER.sub("", turn["content"])
        prompt.append(turn)
    return replace(sides, prompt=prompt)


def _is_clip(value: object) -> bool:
    """Return whether a cell names a video or an audio file, or holds one as `datasets` stores it."""
    value = parsed_if_structure(value)
    if isinstance(value, list):
        return bool(value) and _is_clip(value[0])
    if isinstance(value, dict):
        return bool(value.keys() & {"bytes", "array"}) or _is_clip(value.get("path") or value.get("url"))
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_CLIP_FILE.match(value.strip())))


# Messages and tool calls as text.


def refuse_messages_as_text(source: Columns, fields: Fields, sides: Sides, named: NamedColumns) -> None:
    """Raise `BadRow` if a prompt or an answer that would be trained as text is the JSON of messages or tool calls."""
    for field in sides.fields_read_as_text:
        structure = parsed_if_structure(fields.value(field))
        found = _find_messages_or_calls(structure) if isinstance(structure, list | dict) else None
        if found is None or (field in ("prompt", "input") and calls_in(found[1])):
            continue

        path, value = found
        name = named.name_of(fields.columns[field])
        what = "messages" if are_messages(value) else "tool calls"
        message = (
            f"field {name} holds {what}, which would be trained as text with their braces and quotes. If that is "
            f"meant, pass {named.flag_for_verbatim(name)}"
        )
        remedy = _how_to_read_as_messages(source, fields, field, name, path, what)
        raise BadRow(f"{message}. To train on them as {what}, {remedy}" if remedy else message)


def _find_messages_or_calls(value: object, path: str = "") -> tuple[str, object] | None:
    """Return the dotted path to the messages or the tool calls that a value is or wraps, and those. Or return None."""
    if are_messages(value) or calls_in(value):
        return path, value
    if isinstance(value, list) and value and path:
        return _find_messages_or_calls(value[0], f"{path}.0")
    if isinstance(value, dict):
        for key in _KEYS_THAT_LEAD_TO_MESSAGES:
            found = _find_messages_or_calls(value[key], f"{path}.{key}") if key in value else None
            if found:
                return found
    return None


def _how_to_read_as_messages(source: Columns, fields: Fields, field: str, name: str, path: str, what: str) -> str:
    """Return the remedy by which a column's messages or calls are read as such, or "" if there is none."""
    if field == "input" or not has_column(source, name):
        return ""
    if field == "text":
        return f"pass {columns_flag(fields.given, text='', messages=name + path)}" if what == "messages" else ""
    if field == "prompt" or (path and what == "messages" and fields.columns[field] != ANSWER_COLUMN):
        return f"pass {columns_flag(fields.given, **{field: name + path})}"

    lookup = python_lookup(source, name + path, parses_result=True)
    turn = lookup.code if what == "messages" else f"{{'role': 'assistant', 'tool_calls': {lookup.code}}}"
    return map_advice(f"row | {{{key_to_replace(source, name)!r}: {turn}}}", lookup.module)


def _turns_of(sides: Sides) -> list[Message]:
    return [turn for side in (sides.prompt, *sides.answers) if isinstance(side, list) for turn in side]


def _text_of(side: Side) -> str:
    return side if isinstance(side, str) else "\n".join(turn["content"] for turn in side)
