"""Check the facts that a message names, whatever its wording."""

import re


def has_line(text, *facts):
    """Return whether one line of `text` names all the facts, such as paths, flags, numbers and key terms.

    Case is ignored. A fact must stand as a whole word or number, so a test's name inside `tmp_path` never matches.
    """
    patterns = [rf"(?<!\w)(?<!\d\.){re.escape(str(fact))}(?!\w)(?!\.\d)" for fact in facts]
    return any(all(re.search(pattern, line, re.IGNORECASE) for pattern in patterns) for line in text.splitlines())
