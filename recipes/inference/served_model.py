"""A model behind an OpenAI-compatible server. It gets each prompt as a chat, and shows no tokens or likelihoods."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from recipes.config.arguments import AskArguments
from recipes.config.values import instantiate
from recipes.data.formats.base import Format
from recipes.data.questions import Question, question_from_prompt
from recipes.data.report import RowCounts
from recipes.data.rows.shapes import Recogniser
from recipes.data.types import BadRow, Example, Message
from recipes.inference.answers import Answer
from recipes.inference.client.endpoint import Endpoint
from recipes.inference.client.messages import chat_fields, openai_message
from recipes.inference.client.replies import json_object, read_reply
from recipes.inference.client.requests import Request, json_schema, trial_questions
from recipes.inference.model import Choice, Model
from recipes.inference.saved_model import SavedModel
from recipes.inference.settings import InferenceArguments, ServerArguments
from trainers.models.image_files import UnreadableImage, open_image
from trainers.runtime.errors import Refusal

# The names under which `serving.servers` imports these.
as_sent = openai_message
served_answer = read_reply


def _new_endpoint(server: ServerArguments) -> Endpoint:
    """Return a new client for the server. Each model needs its own, which learns the fields that this model refuses."""
    return Endpoint(str(server.base_url), server.api_key_env, server.max_concurrency)


def open_models(
    names: Sequence[str], args: InferenceArguments, asking: AskArguments, server: ServerArguments
) -> list[Model]:
    """With a server, a name is one of its models unless it is a folder, or a hub id that the server doesn't list."""
    names = list(dict.fromkeys(names))
    if not server.base_url:
        return [SavedModel(name, args, asking) for name in names]
    endpoint = _new_endpoint(server)

    def is_local(name: str) -> bool:
        return os.path.isdir(os.path.expanduser(name)) or (len(names) > 1 and "/" in name and endpoint.lacks(name))

    local = list(filter(is_local, names))
    if local == names:
        raise Refusal("--base_url has no effect: each model is a folder, or a hub id that the server doesn't list.")
    served = [name for name in names if name not in local]
    for name in filter(endpoint.lacks, served if len(served) > 1 else ()):  # some answer to any name, with one model
        raise Refusal(f"{name} is no folder, and {endpoint.base_url} doesn't list it. Correct the name.")
    return [
        SavedModel(name, args, asking)
        if name in local
        else ServedModel(name, args, asking, _new_endpoint(server), server.extra_body)
        for name in names
    ]


class ServedModel(Model):
    def __init__(
        self, name: str, args: InferenceArguments, asking: AskArguments, endpoint: Endpoint, extra_body: dict | None
    ) -> None:
        super().__init__(name, args, asking)
        self.endpoint, self._extra_body = endpoint, extra_body or {}
        if self.data.chat_template_kwargs:  # as vLLM and llama-server take them
            self._extra_body = {"chat_template_kwargs": self.data.chat_template_kwargs} | self._extra_body
        self._all_questions: Sequence[Question] = ()

    def identity(self) -> str:
        return json.dumps([self.name, self.endpoint.base_url, self._extra_body])

    def format(self, kind: type[Format], max_length: int | None = None) -> Format:
        servers_own = SimpleNamespace(chat_template="the server's")
        return instantiate(kind, {"tokenizer": servers_own, "processor": servers_own, "vocab_size": 0})

    def recogniser(self, format: Format, chat_template: str | None = None) -> Recogniser:
        return Recogniser(format, self.data, "tokenizer")

    def kept(self, examples: Iterable[Example], format: Format, counts: RowCounts, skips: bool) -> Iterator[Example]:
        for example in examples:
            if not (example.problem or example.is_chat):
                example.problem = BadRow("a served model takes a prompt, and no document or token ids")
            try:
                for file in example.images:
                    open_image(file)
            except UnreadableImage as error:
                example.problem = BadRow(str(error))
            example.records = [{"prompt_ids": []}]
            counts.add(example, format, skips)
            if not example.problem:
                yield example

    def answers(self, questions: Sequence[Question], temperature: float = 0.0) -> list[Answer]:
        return self.samples(questions, 1, temperature, 0)

    def expect(self, questions: Sequence[Question]) -> None:
        self._all_questions = questions

    def samples(self, questions: Sequence[Question], count: int, temperature: float, first: int) -> list[Answer]:
        def spares() -> list[Request]:
            asked = {question.location for question in questions}
            others = [question for question in self._all_questions if question.location not in asked]
            return [self._request(question, temperature) for question in trial_questions(others)]

        repeated = [question for question in questions for _ in range(count)]
        requests = [
            self._request(question, temperature)._replace(draw=draw if temperature else 0)
            for draw, question in enumerate(repeated, first * count)
        ]
        replies = self.endpoint.complete(requests, self.journal, spares)
        return [read_reply(reply, question) for question, reply in zip(repeated, replies, strict=True)]

    def has_broken_off_answers(self) -> bool:
        return any(missing.is_server_failure for missing in self.endpoint.missing)

    def choose(self, examples: Sequence[Example], labels: list[str] | None) -> list[Choice]:
        """It is shown the choices, and held to them by a JSON schema."""
        requests = []
        for example in examples:
            choices, (*earlier, last) = labels or example.choices, example.prompt
            listed = json.dumps(choices, ensure_ascii=False)
            text = f'{last["content"]}\n\nReply with {{"answer": ...}}, and in it one of these: {listed}'
            question = question_from_prompt(example)._replace(prompt=[*earlier, last | {"content": text}])
            schema = json_schema({"answer": {"type": "string", "enum": choices}})
            requests.append(self._request(question, 0, response_format=schema))
        chosen = []
        for example, reply in zip(examples, self.endpoint.complete(requests, self.journal), strict=True):
            answer = read_reply(reply)
            given = str(json_object(answer.content).get("answer", answer.content)).strip()
            text = next((choice for choice in labels or example.choices if choice.strip() == given), "")
            chosen.append(Choice(text, is_cut=answer.is_cut, missing=answer.missing))
        return chosen

    def _request(self, question: Question, temperature: float, **further_fields: Any) -> Request:
        fields = {"model": self.name, **chat_fields(_chat(question), question.tools)}
        fields |= {"max_tokens": self.args.max_new_tokens, "temperature": temperature, **further_fields}
        return Request(question.location, fields, self._extra_body)


def _chat(question: Question) -> list[Message]:
    assert isinstance(question.prompt, list)  # `ServedModel.kept` lets only chats through
    return question.prompt
