"""The body of a request to a server: our fields, the user's --extra_body, and what is changed if a model refuses it.

ours            {"max_tokens": 256, "temperature": 0}
--extra_body    {"max_completion_tokens": 9000, "temperature": null, "top_k": 1}
sent            {"max_completion_tokens": 9000, "top_k": 1}
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

from recipes.config.extra_body import is_null
from recipes.data.questions import Question

T = TypeVar("T")

# The fields of ours that some models refuse, each with what the user is told once it has been changed.
_NO_GRAMMAR = "takes no grammar, so the form of its answers is not enforced"
FALLBACKS = {
    "temperature": "takes no temperature, so its answers are sampled at its own",
    "response_format": "takes no JSON schema, so only the prompt asks it for JSON",
    "max_tokens": "takes no max_tokens, so the limit is sent as max_completion_tokens",
    "grammar": _NO_GRAMMAR,
    "structured_outputs": _NO_GRAMMAR,
    "stop": "takes no stop sequences, so it writes until its answer ends or reaches the limit",
}
# These are llama-server's and vLLM's names for one option, so they are dropped together.
_GRAMMAR_FIELDS = frozenset({"grammar", "structured_outputs"})


class Request(NamedTuple):
    """A request for one chat completion."""

    location: str  # the row that it is for, such as "test.jsonl, line 3"
    fields: dict[str, Any]  # our fields, with at least `model` and `messages`
    extra_body: Mapping[str, Any]  # the user's fields, which replace ours
    draw: int = 0  # This tells several samples for one prompt apart, so that each is saved under its own key.

    def body(self, refused: Collection[str] = ()) -> dict[str, Any]:
        """Return the body for a model that has refused these fields of ours. Its images are not encoded yet."""
        ours = self._our_fields()
        body = {name: value for name, value in ours.items() if name not in refused}
        if "max_tokens" in refused and "max_tokens" in ours:
            body["max_completion_tokens"] = ours["max_tokens"]
        body |= self.extra_body
        return {name: value for name, value in body.items() if not is_null(value)}

    def fallbacks(self, refused: frozenset[str]) -> Iterator[frozenset[str]]:
        """Yield the sets of fields to try leaving out: `refused`, then also one more option, then two, and so on."""
        ours = self._our_fields()
        options = []
        for name in FALLBACKS:
            option = _GRAMMAR_FIELDS if name in _GRAMMAR_FIELDS else frozenset({name})
            if name in ours and name not in refused and option not in options:
                options.append(option)

        for count in range(len(options) + 1):
            for left_out in combinations(options, count):
                yield refused.union(*left_out)

    def _our_fields(self) -> dict[str, Any]:
        """Return those of our fields that --extra_body doesn't replace."""
        replaced = set(self.extra_body)
        if not is_null(self.extra_body.get("max_completion_tokens")):
            replaced.add("max_tokens")  # Both name the same limit.
        return {name: value for name, value in self.fields.items() if name not in replaced}


def json_schema(properties: dict[str, Any]) -> dict[str, Any]:
    """Return a `response_format` that demands a JSON object with exactly these properties."""
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def trial_rows(rows: Sequence[T], length: Callable[[T], int]) -> list[T]:
    """Return the rows to try a server with: the shortest, and in case it refuses that, the middle one and the last."""
    if not rows:
        return []
    shortest = min(range(len(rows)), key=lambda index: length(rows[index]))
    distinct_indices = dict.fromkeys([shortest, len(rows) // 2, len(rows) - 1])
    return [rows[index] for index in distinct_indices]


def trial_questions(questions: Sequence[Question]) -> list[Question]:
    return trial_rows(questions, lambda question: len(str(question.prompt)))
