"""Turn the body of a request into work for a model, within the server's limits.

A row is read by the same code as a row of a data file. But a file is the user's own, and a request is not. So a request
can't name an image by its path or URL, and can't pass anything to the chat template but plain values that it reads.
"""

import base64
import inspect
import io
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, NoReturn

from PIL import Image
from transformers import PreTrainedTokenizerBase

from recipes.data.questions import question_from_prompt
from recipes.data.read.images import ImageFinder
from recipes.data.read.json_files import parse_json
from recipes.data.read.options import fields_or_bad_row
from recipes.data.render.template import unused_template_arguments
from recipes.data.types import BadRow, Example, Row
from recipes.inference.model import Model, count_tool_calls
from recipes.inference.queries import Decoding, Query
from recipes.inference.served import ServedModel
from recipes.serving.chat_request import ChatRequest, parse_chat_request, parse_predict_request
from recipes.serving.errors import ApiError
from recipes.serving.settings import Limits
from recipes.task.run_map import needs_map
from trainers.models.image_files import ALLOWED_FORMATS, ImageFile, UnreadableImage, open_image
from trainers.runtime.errors import Refusal
from trainers.runtime.files import digest_files

# Under one of these names, a value would reach transformers' own function, or replace what the template is given.
_RESERVED_TEMPLATE_ARGUMENTS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_LOWEST_TEMPERATURE = 1e-5  # As in vLLM, a lower one means greedy. Near zero, dividing by it gives NaN in float32.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Deployment:
    """One of the models that the server was started with."""

    name: str  # as /v1/models lists it
    model: Model  # Only the worker uses this.
    # The same model without its weights. It reads requests while the worker runs, and a tokenizer can't serve both.
    reader: Model


class ChatWork(NamedTuple):
    deployment: Deployment
    request: ChatRequest
    queries: list[Query]  # one for each of the request's `n` answers
    earlier_tool_calls: int


class PredictWork(NamedTuple):
    deployment: Deployment
    examples: list[Example]  # one for each row
    # For each row that can be used: a query for a language model, or its example for a reward model.
    items: dict[int, Query | Example]


class RequestReader:
    """Reads one request. Call `close` once it has been answered, to delete its images."""

    def __init__(self, deployments: Sequence[Deployment], limits: Limits) -> None:
        self._deployments = deployments
        self._limits = limits
        self._guard = _UntrustedRows(limits)

    def close(self) -> None:
        self._guard.finder.delete_images()

    def read_chat(self, body: bytes) -> ChatWork:
        """Return the work for a chat completion, or raise `ApiError`."""
        request = parse_chat_request(self._parse_json(body))
        deployment = find_deployment(self._deployments, request.model)
        decoding = self._decoding(request, deployment.reader)

        offers_tools = request.tool_choice != "none" and request.tools != []
        fields = {
            "messages": request.messages,
            "tools": request.tools if offers_tools else None,
            "chat_template_kwargs": request.chat_template_kwargs,
        }
        self._guard.model = deployment.reader
        try:
            question = deployment.reader.read_chat(_row("The request", fields), offers_tools, self._guard)
        except Refusal as refusal:
            raise ApiError(400, str(refusal), "invalid_value", "messages") from None

        queries = [Query(question, decoding, sample=sample, num_samples=request.n) for sample in range(request.n)]
        return ChatWork(deployment, request, queries, count_tool_calls(question))

    def read_rows(self, body: bytes) -> PredictWork:
        """Return the work for a request to /predict. Raise `ApiError` if it is invalid, or has no usable row."""
        request = parse_predict_request(self._parse_json(body))
        deployment = find_deployment(self._deployments, request.model)
        reader = deployment.reader
        _check_limit(len(request.rows), self._limits.max_rows, "rows", "The number of rows")

        self._guard.model = reader
        try:
            rows = [_row_to_predict(f"rows[{index}]", row, reader) for index, row in enumerate(request.rows)]
            examples = reader.read_rows(rows, guard=self._guard)
        except Refusal as refusal:
            raise ApiError(400, str(refusal), "invalid_value", "rows") from None

        usable = {index: example for index, example in enumerate(examples) if not example.problem}
        if examples and not usable:
            raise ApiError(400, f"{examples[0].location}: {examples[0].problem}.", "invalid_value", "rows")
        if not reader.writes_text:
            return PredictWork(deployment, examples, dict(usable))
        queries = reader.queries([question_from_prompt(example) for example in usable.values()])
        return PredictWork(deployment, examples, dict(zip(usable, queries, strict=True)))

    def _parse_json(self, body: bytes) -> dict[str, Any]:
        """Return the body's JSON object. Refuse one with too much text at once, before any of it is tokenised."""
        try:
            text = body.decode("utf-8-sig")
            content = parse_json(text)
        except UnicodeDecodeError:
            raise ApiError(400, "The body is not valid UTF-8.", "invalid_json") from None
        except BadRow as problem:
            raise ApiError(400, f"The body can't be read: {problem}.", "invalid_json") from None
        if "NaN" in text or "Infinity" in text:  # A data file may have these, and its NaN is read as a missing value.
            json.loads(text, parse_constant=_refuse_constant, strict=False)
        if not isinstance(content, dict):
            raise ApiError(400, "The body must be a JSON object.", "invalid_json")
        _check_characters(_count_characters_outside_images(content), self._limits)
        return content

    def _decoding(self, request: ChatRequest, model: Model) -> Decoding:
        """Return how to answer a request: as the model's task says, with the request's own settings on top."""
        _check_limit(request.n, self._limits.max_n, "n", "n")
        for param in ("max_tokens", "max_completion_tokens"):
            _check_limit(getattr(request, param) or 0, self._limits.max_tokens_limit, param, param)

        is_greedy = request.temperature < _LOWEST_TEMPERATURE
        decoding = model.decoding(0.0 if is_greedy else request.temperature)
        if request.structured_outputs:
            labels = tuple(dict.fromkeys(label.strip() for label in request.structured_outputs.choice))
            if "" in labels:
                raise ApiError(400, "One of the choices is blank. Remove it.", "invalid_value", "structured_outputs")
            _check_characters(sum(map(len, labels)), self._limits)  # They may look like data URLs, which were left out.
            decoding = replace(decoding, labels=labels)
        return replace(
            decoding,
            max_new_tokens=request.max_completion_tokens or request.max_tokens or decoding.max_new_tokens,
            top_p=1.0 if is_greedy else request.top_p,
            seed=secrets.randbits(32) if request.seed is None else request.seed,
            stop=request.stop_texts,
        )


def find_deployment(deployments: Sequence[Deployment], name: str | None) -> Deployment:
    """Return the model that a request names, as it is listed or as the command named it. Nothing else is looked up."""
    if name is None and len(deployments) == 1:
        return deployments[0]
    for deployment in deployments:
        if name in (deployment.name, deployment.model.name):
            return deployment

    listed = ", ".join(deployment.name for deployment in deployments)
    if name is None:
        raise ApiError(400, f"The request names no model. Set model to one of: {listed}.", "invalid_value", "model")
    raise ApiError(404, f"This server has no such model. It has: {listed}.", "model_not_found", "model")


def _row_to_predict(location: str, row: str | Mapping[str, Any], model: Model) -> Row:
    """Return one of the rows that were sent to /predict, converted by any --map unless it is a text."""
    if isinstance(row, str):
        return _row(location, model.text_row(row))
    if model.data.map is None and needs_map(model.task, row):  # The usual message would show the client a local path.
        raise Refusal(
            f"{location} needs the --map function of the model's training, and the server was started without it."
        )
    return model.mapped(_row(location, row))


def _row(location: str, fields: Mapping[str, Any]) -> Row:
    """Return a row that has no folder, so that no value of it is ever looked for as a local file."""
    return Row(location, fields_or_bad_row(dict(fields)), folder=None)


def _refuse_constant(name: str) -> NoReturn:
    raise ApiError(400, f"The body has {name}, which is not valid JSON. Write a missing value as null.", "invalid_json")


def _check_limit(value: int, limit: int, param: str | None, what: str) -> None:
    if value > limit:
        raise ApiError(400, f"{what} is {value:,}, and this server's limit is {limit:,}.", "limit_exceeded", param)


def _check_characters(count: int, limits: Limits) -> None:
    _check_limit(count, limits.max_characters, None, "The number of characters in the request")


def _count_characters_outside_images(content: object) -> int:
    """Return about how many characters a JSON value has, without its strings that are images' data URLs."""
    count = 0
    waiting = [content]
    while waiting:
        value = waiting.pop()
        count += 1
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, str) and not value.startswith("data:"):
            count += len(value)
    return count


class _UntrustedRows:
    """The `RowGuard` for the rows of one request."""

    def __init__(self, limits: Limits) -> None:
        self.finder = _RequestImages(limits)
        self.model: Model | None = None  # the model that the rows are for, once that is known
        self._limits = limits
        self._characters = 0

    def check(self, example: Example) -> None:
        if example.is_tokenised:
            raise Refusal(f"{example.location} has token ids. Send the prompt as text.")
        # A data URL that stands where text belongs has become part of the prompt, so the text is counted once more.
        text = json.dumps([example.row, example.choices], ensure_ascii=False, default=str)
        self._characters += len(text)
        _check_characters(self._characters, self._limits)
        if _LONE_SURROGATE.search(text):  # The body had none, but a list or an object that is given as text may.
            raise Refusal(f"{example.location} has half of a Unicode character, as an escape. Remove it.")

        # A server behind this one might run a tool of another type itself, or connect to an address in it.
        is_forwarded = isinstance(self.model, ServedModel)
        if is_forwarded and not all("function" in tool for tool in example.source_tools):
            raise Refusal(f'{example.location} has a built-in tool. This server takes only those of type "function".')

        for name, value in example.row.get("chat_template_kwargs", {}).items():
            if not self._may_pass_to_template(name, value):
                raise Refusal(
                    f"{example.location}: chat_template_kwargs can't set {name}. It takes only a switch, a number or a "
                    "text that the model's chat template reads, such as enable_thinking."
                )

    def _may_pass_to_template(self, name: str, value: object) -> bool:
        if name in _RESERVED_TEMPLATE_ARGUMENTS or not isinstance(value, bool | int | float | str):
            return False
        tokenizer = self.model.tokenizer if self.model else None  # The template of a served model is unknown.
        return tokenizer is None or not unused_template_arguments(tokenizer, {name: value})


class _RequestImages(ImageFinder):
    """Accepts only the bytes of images, and keeps them in a temporary folder until the request has been answered."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._folder: TemporaryDirectory | None = None
        self._count = 0

    def file(self, value: str | bytes, folder: str | None) -> ImageFile:
        content = value if isinstance(value, bytes) else _decode_bare_base64(value)
        self._count += 1
        _check_limit(self._count, self._limits.max_images, None, "The number of images")
        _check_limit(_count_pixels(content), self._limits.max_image_pixels, None, "An image's number of pixels")

        if self._folder is None:
            self._folder = TemporaryDirectory(prefix="recipes-serve-")
        path = Path(self._folder.name, f"image-{self._count}")
        path.write_bytes(content)
        image: ImageFile = {"path": str(path), "digest": digest_files([path])}
        try:
            open_image(image)
        except UnreadableImage:
            raise Refusal("An image is damaged, or has 32 bits a pixel. Send it as an ordinary PNG or JPEG.") from None
        return image

    def delete_images(self) -> None:
        if self._folder:
            self._folder.cleanup()


def _decode_bare_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise Refusal(
            "This server opens no URL and no path. Send each image's content, as data:image/png;base64,..."
        ) from None


def _count_pixels(content: bytes) -> int:
    """Return an image's number of pixels from its header, without decoding it."""
    try:
        with Image.open(io.BytesIO(content), formats=ALLOWED_FORMATS) as image:
            return image.width * image.height
    except Exception:  # For a damaged or huge file, Pillow raises errors of any type.
        raise Refusal("An image can't be read, or is far too large. Send it as data:image/png;base64,...") from None
