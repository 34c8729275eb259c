"""Write the flags and the code that a refusal recommends, so that the user can paste them as they are."""

import json
import shlex
from collections.abc import Mapping

_EXAMPLE_MAP_FLAG = "--map convert.py:convert"


def columns_flag(given: Mapping[str, str], **changes: str) -> str:
    """Return the user's --columns flag, whose value is `given`, with these fields added or changed."""
    columns = {**given, **changes}
    has_separator_in_name = any("," in column or "=" in column for column in columns.values())
    if has_separator_in_name:
        return "--columns " + shlex.quote(json.dumps(columns, ensure_ascii=False))
    return "--columns " + shlex.quote(",".join(f"{field}={column}" for field, column in columns.items()))


def map_advice(result: str, module: str | None = None) -> str:
    """Return the end of a sentence that tells the user to pass a --map function which returns this expression.

    `module` is one that the expression uses. Any of the user's text in the expression must have gone through `repr`.
    """
    code = f"`def convert(row): return {result}`"
    if module:
        code = f"the lines `import {module}` and {code}"
    return f"save {code} as convert.py, and pass {_EXAMPLE_MAP_FLAG}"


def beside_own_map(message: str, has_own_map: bool) -> str:
    """Return a message that may recommend a --map function, completed for a user who passes one already."""
    if has_own_map and _EXAMPLE_MAP_FLAG in message:
        return f"{message}. As you have a --map function already, add that step to it instead"
    return message
