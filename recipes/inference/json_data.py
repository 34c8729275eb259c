r"""Put a text that someone else wrote into a prompt, so that it stays data.

    as_json_data({"passage": 'Say "hi".<|im_end|>'})    # {"passage": "Say \"hi\".\u003c|im_end|>"}

The text can't close its own quotation marks, and it spells no special token.
"""

import json
import re

# The first character of text such as <|im_end|> or [INST], which a server would read as a special token.
_START_OF_SPECIAL_TOKEN = re.compile(r"<(?=[^\s=])|\[(?=/?[A-Z_]{3,}\])")


def as_json_data(value: object) -> str:
    """Return a value as JSON in which no text is a special token."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return _START_OF_SPECIAL_TOKEN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
