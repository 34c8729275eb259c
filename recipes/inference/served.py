"""`ServedModel`: a model behind an OpenAI-compatible server. It gets each prompt as a chat, and shows no tokens.

A label is asked for in one of two ways:

    as the model was trained    The prompt is unchanged. If the model's task is known, a grammar holds it to the labels.
    with the labels listed      The prompt lists them, and a JSON schema holds the model to them.

A model whose task is unknown is asked in the first way, and in the second only if its reply is no label.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

from recipes.config.arguments import AskArguments, DataArguments
from recipes.config.values import instantiate
from recipes.data.formats.base import Format
from recipes.data.questions import Question
from recipes.data.types import BadRow, Example, Message
from recipes.inference.answers import Answer, Choice, Usage
from recipes.inference.client.connection import RequestFailure
from recipes.inference.client.endpoint import Endpoint
from recipes.inference.client.messages import chat_fields
from recipes.inference.client.replies import Missing, Reply, json_object, read_reply
from recipes.inference.client.requests import Request, json_schema
from recipes.inference.labels import LabelSet
from recipes.inference.model import Model
from recipes.inference.queries import Delivery, Query
from recipes.inference.settings import InferenceArguments
from recipes.task.record import Task
from trainers.models.image_files import UnreadableImage, open_image
from trainers.runtime.errors import Refusal

TASK_FIELD = "finetune_recipes_task"  # `recipes serve` lists each model's task under this name.

_TOKENS_AFTER_A_LABEL = 8  # for its end, and for what a chat template writes around it
_THINKING_TAGS = ("<think>", "</think>")


class ServedModel(Model):
    def __init__(
        self,
        name: str,
        task: Task,
        args: InferenceArguments,
        prompting: AskArguments,
        endpoint: Endpoint,
        extra_body: dict | None = None,
        name_at_server: str | None = None,
    ) -> None:
        """`task` is empty unless a folder or the server has told it. `name_at_server` defaults to `name`."""
        super().__init__(name, task, args, prompting)
        self.endpoint = endpoint
        self.name_at_server = name_at_server or name
        self._extra_body = extra_body or {}
        self._has_own_labels = bool(task.labels)  # A task that is borrowed later doesn't change this.
        # Set this in a server, whose clients wait for their own answers, and try again by themselves.
        self.asks_only_once = False

    def identity(self) -> str:
        template_kwargs = self.data.chat_template_kwargs
        body = ({"chat_template_kwargs": template_kwargs} if template_kwargs else {}) | self._extra_body
        return json.dumps([self.name, self.endpoint.base_url, body])

    @property
    def gives_probabilities(self) -> bool:  # type: ignore[override]
        """Only `recipes serve` scores labels, which needs more than OpenAI's API can do."""
        return self._is_recipes_serve

    @property
    def _is_recipes_serve(self) -> bool:
        return TASK_FIELD in (self.endpoint.models() or {}).get(self.name_at_server, {})

    @property
    def _can_be_held_to_labels(self) -> bool:
        """Whether the prompt need not list the labels: the model was trained on them, or its server scores them."""
        return self._has_own_labels or self.gives_probabilities

    def without_task(self, args: InferenceArguments, data: DataArguments) -> Self:
        """Raise `Refusal` if the server itself puts each prompt into the model's task."""
        listed = (self.endpoint.models() or {}).get(self.name_at_server, {})
        if any((listed.get(TASK_FIELD) or {}).get(name) for name in ("prompt_template", "labels")):
            raise Refusal(
                f"`recipes serve` applies the template and the labels of {self.name} to every prompt, so that model "
                "can't be asked anything else there. Name its folder instead, without --base_url."
            )
        plain = super().without_task(args, data)
        plain._has_own_labels = False
        plain.task = replace(plain.task, thinking_kwargs={})  # Many servers refuse arguments for a chat template.
        return plain

    def has_broken_off_answers(self) -> bool:
        return any(missing.is_server_failure for missing in self.endpoint.missing)

    # Prompts.

    def _chat_template_setting(self, keeps_raw_prompts: bool) -> str:
        return "tokenizer"  # The API takes only chats.

    def _make_format(self, kind: type[Format], max_length: int | None) -> Format:
        stand_in = SimpleNamespace(chat_template="the server's")
        return instantiate(kind, {"tokenizer": stand_in, "processor": stand_in, "vocab_size": 0})

    def tokenise(self, examples: Iterable[Example], format: Format, notes: set[str] | None = None) -> Iterator[Example]:
        """Yield the examples without tokens, after checking that each is a chat whose images can be read."""
        for example in examples:
            if not (example.problem or example.is_chat):
                example.problem = BadRow("a served model takes a prompt, and no document or token ids")
            try:
                for file in example.images:
                    open_image(file)
            except UnreadableImage as error:
                example.problem = BadRow(str(error))
            example.records = [{"prompt_ids": []}]
            yield example

    # Answers.

    def answer(self, queries: Sequence[Query]) -> list[Answer]:
        deliveries = [Delivery(query, _THINKING_TAGS) for query in queries]
        answers: dict[int, Answer] = {}

        # A question's own choices are in no prompt, so such a question is never asked as it is.
        as_they_are = [index for index, query in enumerate(queries) if query.decoding.labels or not query.choices]
        requests = [self._request_as_trained(queries[index]) for index in as_they_are]
        for index, reply in zip(as_they_are, self._send(requests, as_they_are, queries, deliveries), strict=True):
            answers[index] = _read(reply, queries[index])

        to_list = [
            index for index, query in enumerate(queries) if self._needs_choices_listed(query, answers.get(index))
        ]
        requests = [self._request_with_choices_listed(queries[index]) for index in to_list]

        def spares() -> list[Request]:  # If those few are all refused, these show whether their rows are at fault.
            return [self._request_with_choices_listed(query) for query in queries if query.choices]

        for index, reply in zip(to_list, self._send(requests, to_list, queries, deliveries, spares), strict=True):
            answer = _read(reply, queries[index])
            answers[index] = answer._replace(content=str(json_object(answer.content).get("answer", answer.content)))

        finished = []
        for index, query in enumerate(queries):
            answer = self._as_choice(answers[index], query) if query.choices else answers[index]
            finished.append(deliveries[index].finish(answer))
        return finished

    def _has_saved_text(self, query: Query) -> bool:
        return self.endpoint.has_saved_reply(self._request_as_trained(query), self.journal)

    def _send(
        self,
        requests: list[Request],
        indices: list[int],
        queries: Sequence[Query],
        deliveries: list[Delivery],
        spares: Callable[[], Iterable[Request]] = tuple,
    ) -> list[Reply | Missing]:
        """Return the reply to each request. `indices` has the index of each one's query and delivery."""
        if not self.asks_only_once:
            return self.endpoint.complete(requests, self.journal, spares) if requests else []
        return [
            self._send_once(request, queries[index], deliveries[index])
            for request, index in zip(requests, indices, strict=True)
        ]

    def _send_once(self, request: Request, query: Query, delivery: Delivery) -> Reply | Missing:
        """Send one request without retries, and pass the reply to the query's listener in pieces if it wants them."""
        listener = query.listener
        # Only a stream can be closed once the listener is cancelled, so free text is streamed in any case. Tool calls
        # are streamed only on demand, since not every server can do that.
        if listener is None or query.choices or (query.question.tools and not listener.wants_text):
            return self.endpoint.ask_once(request)
        reasoning = ""
        text = ""

        def on_delta(delta: dict[str, Any]) -> bool:
            nonlocal reasoning, text
            if listener.wants_text:
                reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
                text += delta.get("content") or ""
                so_far = Answer.from_text(text)
                delivery.send_so_far(reasoning or so_far.reasoning or "", so_far.content)
            return not listener.is_cancelled

        return self.endpoint.ask_once(request, on_delta)

    def _needs_choices_listed(self, query: Query, first_answer: Answer | None) -> bool:
        """Return whether a query must be asked with its choices in the prompt, given any answer without them."""
        if first_answer is None:
            return True
        if not query.choices or first_answer.missing or self._can_be_held_to_labels:
            return False
        return LabelSet(query.choices).find(first_answer.content) is None

    def _as_choice(self, answer: Answer, query: Query) -> Answer:
        """Return the answer as exactly one of the query's choices, or as empty if it is none of them."""
        if answer.missing:
            return answer
        choice = answer.choice or Choice()
        if query.decoding.min_probability and choice.probability is None:
            raise RequestFailure(
                f"--min_probability needs each label's probability, and the server of {self.name} gave none",
                "Remove that flag, or use the model without --base_url.",
            )
        label = LabelSet(query.choices).find(answer.content) or ""
        return Answer(answer.text, label.strip(), is_cut=answer.is_cut, choice=choice, usage=answer.usage)

    # Requests.

    def _request_as_trained(self, query: Query) -> Request:
        """Return the request for a query's prompt as it is."""
        labels = query.decoding.labels
        if not labels:
            return self._request(query, query.question)

        # No token is shorter than a byte.
        fields: dict[str, Any] = {"max_tokens": max(len(label.encode()) for label in labels) + _TOKENS_AFTER_A_LABEL}
        if self._can_be_held_to_labels:
            # llama-server reads the first of these, and vLLM and `recipes serve` read the second.
            fields["grammar"] = "root ::= " + " | ".join(_grammar_literal(label) for label in labels)
            fields["structured_outputs"] = {"choice": list(labels)}
        return self._request(query, query.question, **fields)

    def _request_with_choices_listed(self, query: Query) -> Request:
        """Return the request that lists a query's choices after its prompt, and asks for one of them as JSON."""
        choices = list(query.choices)
        *earlier_turns, last_turn = _turns(query.question)
        listed = json.dumps(choices, ensure_ascii=False)
        text = f'{last_turn["content"]}\n\nReply with {{"answer": ...}}, and in it one of these: {listed}'
        question = query.question._replace(prompt=[*earlier_turns, last_turn | {"content": text}])
        response_format = json_schema({"answer": {"type": "string", "enum": choices}})
        temperature = query.decoding.temperature or 0  # Saved answers have this in their key as a whole number.
        return self._request(query, question, temperature=temperature, response_format=response_format)

    def _request(self, query: Query, question: Question, **other_fields: Any) -> Request:
        decoding = query.decoding
        fields = {"model": self.name_at_server} | chat_fields(_turns(question), question.tools)
        fields |= {"max_tokens": decoding.max_new_tokens, "temperature": decoding.temperature}
        if self.task.tools and not question.tools and self._is_recipes_serve:
            fields["tools"] = []  # That server would otherwise offer the tools of the model's training.
        if decoding.top_p < 1:
            fields["top_p"] = decoding.top_p
        if decoding.stop:
            fields["stop"] = list(decoding.stop)
        if self.asks_only_once and decoding.temperature:
            fields["seed"] = (decoding.seed + query.sample) % 2**31

        # This is the field in which vLLM, llama-server and `recipes serve` take the chat template's arguments.
        template_kwargs = self.task.thinking_kwargs | self.task.chat_template_kwargs
        template_kwargs |= (self.data.chat_template_kwargs or {}) | (question.template_kwargs or {})
        extra_body = ({"chat_template_kwargs": template_kwargs} if template_kwargs else {}) | self._extra_body

        draw = query.number * query.num_samples + query.sample if decoding.temperature else 0
        return Request(question.location, fields | other_fields, extra_body, draw)


def _turns(question: Question) -> list[Message]:
    assert isinstance(question.prompt, list)  # `ServedModel.tokenise` lets only chats through.
    return question.prompt


def _read(reply: Reply | Missing, query: Query) -> Answer:
    """Return the answer in a reply, with its usage, and with the probability that `recipes serve` gives a label."""
    answer = read_reply(reply, query.question)
    if isinstance(reply, Missing):
        return answer

    usage = reply.get("usage") or {}
    counts = [usage.get(name) for name in Usage._fields] if isinstance(usage, dict) else [None]
    if all(isinstance(count, int) for count in counts):
        answer = answer._replace(usage=Usage(*counts))  # type: ignore[arg-type]

    message = reply["message"]
    if isinstance(message.get("probability"), int | float):
        # A server with its own --min_probability leaves an unsure row's content empty.
        answer = answer._replace(choice=Choice(message["probability"], str(message.get("unsure_label") or "")))
    return answer


def _grammar_literal(text: str) -> str:
    """Return a text as a string of llama.cpp's grammars, in which nothing but a few escapes has a meaning."""
    for character, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r")):
        text = text.replace(character, escaped)
    return f'"{text}"'
