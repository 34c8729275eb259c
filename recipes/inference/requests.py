"""The body of a request to a server: our fields, the user's --extra_body, and what is changed if a model refuses it.

ours            {"max_tokens": 256, "temperature": 0}
--extra_body    {"max_completion_tokens": 9000, "temperature": null, "top_k": 1}
sent            {"max_completion_tokens": 9000, "top_k": 1}
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from recipes.config.extra_body import is_null

# The fields of ours that some models refuse, each with what the user is told once it has been changed.
FALLBACKS = {
    "temperature": "takes no temperature, so its answers are sampled at its own",
    "response_format": "takes no JSON schema, so only the prompt asks it for JSON",
    "max_tokens": "takes no max_tokens, so the limit is sent as max_completion_tokens",
}


class Request(NamedTuple):
    location: str
    fields: dict[str, Any]
    extra_body: Mapping[str, Any]
    draw: int = 0  # tells samples of one prompt apart

    def body(self, refused: Collection[str] = ()) -> dict[str, Any]:
        """Return what is sent to a model that has refused these fields of ours. The user's own always stay."""
        body = {name: value for name, value in self._our_fields().items() if name not in refused}
        if "max_tokens" in refused and "max_tokens" in self._our_fields():
            body["max_completion_tokens"] = self.fields["max_tokens"]
        body |= self.extra_body
        return {name: value for name, value in body.items() if not is_null(value)}

    def fallbacks(self, refused: frozenset[str]) -> Iterator[frozenset[str]]:
        """Yield `refused`, and then that with each combination of our other optional fields, the fewest first."""
        optional = [name for name in FALLBACKS if name in self._our_fields() and name not in refused]
        for count in range(len(optional) + 1):
            for names in combinations(optional, count):
                yield refused.union(names)

    def _our_fields(self) -> dict[str, Any]:
        replaced = set(self.extra_body)
        if not is_null(self.extra_body.get("max_completion_tokens")):
            replaced.add("max_tokens")  # both name the same limit
        return {name: value for name, value in self.fields.items() if name not in replaced}
