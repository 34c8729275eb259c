"""The body of a request for a chat completion. A field that the server would not apply is refused, not ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from recipes.serving.errors import ApiError

_MAX_CHOICES = 5000
_Text = Annotated[str, Field(min_length=1, max_length=1000)]
_Zero = Annotated[float, Field(ge=0, le=0)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _TextFormat(_Body):
    type: Literal["text"]


class _StructuredOutputs(_Body):
    choice: list[_Text] = Field(min_length=1, max_length=_MAX_CHOICES)


class ChatRequest(_Body):
    model: str | None = None  # It may be left out if the server has only one.
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] = "auto"

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = None
    stop: _Text | Annotated[list[_Text], Field(max_length=4)] | None = None

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    # These two are vLLM's. The first restricts the answer to some labels.
    structured_outputs: _StructuredOutputs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    grammar: str | None = None  # This is llama-server's. It is accepted only beside `structured_outputs`.

    # Clients send these by habit. They are accepted only with the value that changes nothing.
    frequency_penalty: _Zero = 0
    presence_penalty: _Zero = 0
    logprobs: Literal[False] = False
    store: Literal[False] = False
    parallel_tool_calls: Literal[True] = True
    response_format: _TextFormat | None = None

    # These say who is asking, and have no effect on the answer in OpenAI's API either.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @property
    def stop_texts(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class PredictRequest(_Body):
    model: str | None = None
    rows: list[dict[str, Any] | str]


def parse_chat_request(body: dict[str, Any]) -> ChatRequest:
    try:
        request = ChatRequest.model_validate(_without_nulls(body))
    except ValidationError as error:
        raise _as_api_error(error) from None
    if request.grammar and not request.structured_outputs:
        message = (
            'grammar is not supported. To restrict the answer to labels, send structured_outputs: {"choice": [...]}.'
        )
        raise ApiError(400, message, "unsupported_parameter", "grammar")
    return request


def parse_predict_request(body: dict[str, Any]) -> PredictRequest:
    try:
        return PredictRequest.model_validate(_without_nulls(body))
    except ValidationError as error:
        if error.errors()[0]["loc"][0] == "rows":
            message = 'The field rows needs a list of objects or of strings, as in {"rows": [{"Body": "Hello"}]}.'
            raise ApiError(400, message, "invalid_value", "rows") from None
        raise _as_api_error(error) from None


def _without_nulls(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def _as_api_error(error: ValidationError) -> ApiError:
    """Return the first of pydantic's findings as an error that names the field."""
    finding = error.errors(include_input=False)[0]
    param = str(finding["loc"][0]) if finding["loc"] else None
    place = ".".join(str(part) for part in finding["loc"])
    if finding["type"] == "extra_forbidden":
        return ApiError(400, f"This server doesn't support {place}. Remove it.", "unsupported_parameter", param)
    return ApiError(400, f"The field {place} can't be used: {finding['msg']}.", "invalid_value", param)
