"""Find the JSON objects in a reply. Each is parsed by itself, so a mistake in one doesn't cost the others.

The writer is asked for one object a line, but a list, a Markdown fence or words around the objects do no harm.
"""

import json
import re

from recipes.synthesis.drops import Drops, Kind
from recipes.synthesis.writer import Reply
from recipes.toolkit import printable

FAILED = "the request failed"

# An object such as {"items": [{...}]} only wraps the others.
_START_OF_OBJECT = re.compile(r'\{\s*"(?!\w+"\s*:\s*\[\s*\{)')
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)  # An answer such as 1.50 stays as written.


def parse_reply(reply: Reply, keys: tuple[str, ...], kind: Kind, source: str, drops: Drops) -> list[dict[str, str]]:
    """Return the reply's objects that have a text for each of the keys. Count the others as dropped `kind`."""
    starts = [match.start() for match in _START_OF_OBJECT.finditer(reply.text)]
    if reply.failure:
        drops.add("replies", FAILED, source, reply.failure)
    elif not starts:
        drops.add("replies", "cut before any JSON" if reply.is_cut else "no JSON in it", source, reply.text)
    elif reply.is_cut:
        drops.add("replies", "the end was cut off", source, reply.text[starts[-1] :])

    objects = []
    for start in starts:
        texts = _texts_of_object(reply.text[start:], keys)
        is_counted_as_cut = reply.is_cut and start == starts[-1]
        if texts:
            objects.append(texts)
        elif not is_counted_as_cut:
            drops.add(kind, "can't be parsed", source, reply.text[start:])
    return objects


def _texts_of_object(text: str, keys: tuple[str, ...]) -> dict[str, str] | None:
    """Return the values of the keys in the object that `text` starts with, or None unless all are printable texts."""
    try:
        found, _ = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    if not all(isinstance(found.get(key), str) for key in keys):
        return None
    texts = {key: " ".join(found[key].split()) for key in keys}
    are_usable = all(value and printable(value) == value for value in texts.values())
    return texts if are_usable else None
