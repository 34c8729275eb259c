"""The chat templates that TRL ships, on tiny tokenizers that have their markers as tokens."""

import re
from pathlib import Path

import trl

from support import tiny

_FOLDER = Path(trl.__file__).parent / "chat_templates"
_MARKER = re.compile(
    r"<\|[^\s<>{}']+>|<[^\s<>{}']+\|>|<\uff5c[^\s<>']+\uff5c>|<\w+_of_\w+>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"
)


def source(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def shipped(name):
    """Arguments for `tiny.tokenizer` and the `models` fixture."""
    # Some build their role markers from pieces.
    roles = (
        {f"<|{role}|>" for role in ("system", "user", "assistant")}
        if re.search(r"""["']<\|["']""", source(name))
        else set()
    )
    return {"template": source(name), "markers": tuple(sorted({*_MARKER.findall(source(name)), *roles}))}


def _takes_text(name):
    try:
        return "ZQX" in tiny.tokenizer(template=source(name)).apply_chat_template(
            [tiny.turn("user", "ZQX")], tokenize=False
        )
    except Exception:
        return False


NAMES = [
    path.stem
    for path in sorted(_FOLDER.glob("*.jinja"))
    if not path.stem.endswith("_training") and _takes_text(path.stem)
]
