"""`Model`: a model together with its task. Every command asks through it, so what was measured is what is served.

model = recipes.load("outputs/tickets")
model.predict([{"Subject": "Refund", "Body": "Charged twice."}])    # [{"answer": "billing", "probability": 0.98}]
model.chat([{"role": "user", "content": "Hi"}])                     # {"role": "assistant", "content": "Hello!"}
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from recipes.config.arguments import AskArguments, DataArguments
from recipes.config.values import FROM_PYTHON, PythonValue, instantiate
from recipes.data.formats.base import Format
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import Question, question_from_prompt
from recipes.data.read.images import ImageFinder
from recipes.data.read.mapping import RowMap
from recipes.data.read.objects import read_python_data
from recipes.data.render.reasoning import THINKING_OFF
from recipes.data.report import RowCounts
from recipes.data.rows.columns import has_column
from recipes.data.rows.compose import Composer
from recipes.data.rows.message_parts import IMAGE_PARTS
from recipes.data.rows.messages import as_messages
from recipes.data.rows.recogniser import Recogniser
from recipes.data.selection import PromptSplit, SplitRule
from recipes.data.types import BadRow, Example, Message, Row, new_turn
from recipes.inference.answers import Answer
from recipes.inference.queries import Decoding, Query
from recipes.inference.settings import InferenceArguments
from recipes.storage.journal import Journal
from recipes.task.prompting import TaskRecogniser
from recipes.task.record import Task
from recipes.task.run_map import refuse_rows_that_need_map
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure

Result = dict[str, Any]  # what `predict` returns for one row

# These say how a model is loaded and measured, and nothing about its prompts.
_TASK_ENTRIES_ABOUT_WEIGHTS = (
    "release", "recipe", "end_tokens", "base", "base_weights", "reference", "reference_revision", "reference_weights",
    "processor_kwargs",
)  # fmt: skip


class RowGuard(Protocol):
    """Limits what rows may do if they are not the user's own, as in a request to a server."""

    @property
    def finder(self) -> ImageFinder:
        """Takes the place of the usual way to find a row's images."""

    def check(self, example: Example) -> None:
        """Raise an error for a recognised row that must not be tokenised."""


class Model:
    """What a local and a served model have in common. docs/reference/python.md lists the public members."""

    tokenizer: Any = None  # A served model has none.
    writes_text = True  # False for a reward model.
    gives_probabilities = True

    def __init__(self, name: str, task: Task, args: InferenceArguments, prompting: AskArguments) -> None:
        """`prompting` has the user's own settings about rows and prompts, which override the task's."""
        self.name = name
        self.task = task
        self.args = args
        self.data = instantiate(DataArguments, vars(prompting))

        self.row_map = RowMap.named(self.data.map)
        self.given_labels: tuple[str, ...] = ()  # those of --choices
        self.min_probability: float | None = None
        self.journal = Journal()  # A command sets one that has a file, to be able to resume.
        # These two decide which rows --eval_fraction holds out.
        self.split_seed = args.seed
        self.split_rule: SplitRule = PromptSplit
        self._chats_answered = 0
        self._formats: dict[tuple[type[Format], int | None], Format] = {}

    # The public interface.

    def predict(self, rows: Any, temperature: float = 0.0) -> list[Result]:
        """Return a dict for each row, with its `answer`, a classifier's `probability`, or a reward model's `score`.

        `rows` is a list of dicts with the training's columns or of strings, a DataFrame or a Dataset. A row that can't
        be answered, such as an empty one, gets an empty answer, and the reason under `missing`.
        """
        examples = self.read_rows(self._rows_from_python(rows))
        if examples and all(isinstance(example.problem, BadRow) for example in examples):
            raise Refusal(f"{examples[0].location}: {examples[0].problem}.")
        return self.results(examples, temperature)

    def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict] | None = None,
        temperature: float = 0.0,
        max_new_tokens: int | None = None,
    ) -> Message:
        """Return the model's next message in a chat. Both `messages` and the result are in OpenAI's format.

        Tool calls are returned, and not run. Without `tools`, the model is shown those that it was trained with.
        """
        if isinstance(messages, str):
            raise Refusal('chat takes a list of messages, such as [{"role": "user", "content": "Hello"}].')
        [row] = read_python_data(PythonValue(FROM_PYTHON, [{"messages": messages, "tools": tools}]))
        question = self.read_chat(row._replace(location="The chat"), offers_tools=tools != [])
        decoding = self.decoding(temperature)
        if max_new_tokens:
            decoding = replace(decoding, max_new_tokens=max_new_tokens)

        # Each chat has its own number, so that sampling gives another answer when the same chat is sent again.
        [answer] = self.answer([Query(question, decoding, number=self._chats_answered)])
        self._chats_answered += 1
        if answer.missing:
            raise RunFailure(f"{self.name} gave no answer: {answer.missing}.")
        return answer.openai_message(count_tool_calls(question))

    def are_saved(self, rows: Any) -> list[bool]:
        """Return, for each row, whether `predict` would take its greedy answer from `journal`. Labels don't count."""
        examples = self.read_rows(self._rows_from_python(rows))
        decoding = self.decoding()
        return [
            not example.problem and self._has_saved_text(Query(question_from_prompt(example), decoding, number))
            for number, example in enumerate(examples)
        ]

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that every answer is one of, or () if the model writes any text."""
        if self.given_labels:
            return self.given_labels
        is_classifier = self.task.is_classifier if self.data.label_column is None else bool(self.data.label_column)
        return tuple(self.task.labels or ()) if is_classifier and self.writes_text else ()

    # How the model is prompted.

    @property
    def system_prompt(self) -> str:
        """The system prompt for rows that have none: the user's, or else the task's."""
        if self.data.system_text is not None:
            return self.data.system_text
        return self.task.system_prompt or ""

    @property
    def prompt_template(self) -> str | None:
        """The user's --prompt_template, or else the task's."""
        return self.task.column_settings(vars(self.data), None).get("prompt_template", self.data.prompt_template)

    @property
    def trained_as(self) -> str:
        """The form of the model's prompts: "chat", "question" or "plain"."""
        return "chat"

    @property
    def prompt_column(self) -> str:
        """The column under which a text becomes a prompt of that form."""
        return "question" if self.trained_as == "question" else "prompt"

    def borrow_task(self, other: Task) -> None:
        """Prompt this model as another one was trained, so that the two can be compared on the same rows."""
        borrowed = ("prompt_template", "columns", "answer_columns", "label_column", "labels", "processor_kwargs")
        self.task = replace(self.task, **{name: getattr(other, name) for name in borrowed})
        if not self.task.recipe:
            self.task = replace(self.task, system_prompt=other.system_prompt, tools=other.tools)
        self._formats.clear()

    def without_task(self, args: InferenceArguments, data: DataArguments) -> Self:
        """Return the same weights with these settings, prompted as if they had never been trained for a task.

        The copy has no template, labels, system prompt or tools, and its thinking is off if its chat template has a
        switch for that. So a fine-tuned model gets the same prompts as a base with the same chat template.
        """
        kept_entries = {name: getattr(self.task, name) for name in _TASK_ENTRIES_ABOUT_WEIGHTS}
        plain = copy.copy(self)
        plain.task = Task(thinking_kwargs=THINKING_OFF, **kept_entries)
        plain.args = args
        plain.data = data
        plain.row_map = None
        plain.split_rule = PromptSplit
        plain.given_labels = ()
        plain.min_probability = None
        plain._formats = {}
        return plain

    def task_for_clients(self) -> dict[str, Any]:
        """Return what a client of `recipes serve` needs to know of the task, with the server's own settings applied."""
        label_column = self.task.label_column if self.labels else None
        return replace(self.task, label_column=label_column, labels=list(self.labels) or None).for_clients()

    def notice_missing_tools(self, examples: Iterable[Example] = ()) -> None:
        """Tell the user if the model was trained with tools, and none of these rows or the settings offer it any."""
        has_tools = self.data.tools or self.task.tools or any(example.has_tools for example in examples)
        if self.task.uses_tools and not has_tools:
            notice(f"{self.name} was trained with tools, but is offered none. Continuing. Pass them with --tools.")

    # From rows to questions.

    def read_rows(
        self, rows: Iterable[Row], needs_answers: bool = False, guard: RowGuard | None = None
    ) -> list[Example]:
        """Return an example for each row, ready for `results`. One that can't be answered has its `problem`.

        `needs_answers` also reads each row's right answer, for a scorer.
        """
        format = self.format(Prompts if self.writes_text else ScoredAnswers)
        needs_answers = needs_answers or not self.writes_text
        data = self.data
        if not needs_answers:  # Then it doesn't matter whether a row's own answer is labelled good.
            data = replace(data, columns=(data.columns or {}) | {"label": ""}, answer_columns=None, label_column=None)
        # As a part of the task, the user's own template also applies to a row that is only a text or a chat.
        task = replace(self.task, prompt_template=self.prompt_template)
        data = replace(data, prompt_template=None)
        recogniser = TaskRecogniser(task, format, data, self._chat_template_setting(False), needs_answers)
        if self.writes_text:
            rows = (self._with_lone_text_as_prompt(row) for row in rows)
        return self._recognise_and_tokenise(rows, recogniser, guard)

    def read_chat(
        self, row: Row, offers_tools: bool = True, guard: RowGuard | None = None, max_length: int | None = None
    ) -> Question:
        """Return the question for a row that has `messages`, and perhaps `tools`. Raise `Refusal` if it is unusable."""
        if not self.writes_text:
            raise Refusal(f"{self.name} is a reward model, so it can't chat. It scores answers that it is given.")
        try:
            fields = self._fields_of_chat(row)
        except BadRow as problem:
            raise Refusal(f"{row.location}: {problem}.") from None

        format = self.format(Prompts, max_length)
        # A chat has none of the columns that settings name, so only the template applies to it.
        task = replace(self.task, prompt_template=self.prompt_template, columns={}, answer_columns=None)
        data = replace(self.data, prompt_template=None, columns=None, answer_columns=None, label_column=None)
        recogniser = TaskRecogniser(task, format, data, self._chat_template_setting(False), rows_are_chats=True)
        if not offers_tools:
            recogniser.prompting.tools = []
        [example] = self._recognise_and_tokenise([row._replace(fields=fields)], recogniser, guard)
        if example.problem:
            raise Refusal(f"{row.location}: {example.problem}.")
        return question_from_prompt(example)

    def mapped(self, row: Row) -> Row:
        """Return a caller's row as the user's --map converts it. A prompt that was typed is no such row."""
        if self.row_map:
            return self.row_map.apply_one_to_one(row)
        self.refuse_if_map_is_missing(row.fields if isinstance(row.fields, dict) else None)
        return row

    def refuse_if_map_is_missing(self, columns: Mapping[str, Any] | None) -> None:
        """Raise `Refusal` if a row needs the --map function of the model's training, and the user has given none."""
        if self.data.map is None:
            refuse_rows_that_need_map(self.task, self.name, columns)

    def text_row(self, text: str, images: Sequence[str] = ()) -> dict[str, Any]:
        """Return the row for a prompt that the user typed, with the paths of any images."""
        if images:
            return {"messages": [new_turn("user", text) | {"images": list(images)}]}
        if self.trained_as == "chat" and text.strip():  # In a turn, a text that looks like JSON stays text.
            return {"messages": [new_turn("user", text)]}
        return {self.prompt_column: text}

    def recogniser(self, format: Format, keeps_raw_prompts: bool = False) -> Recogniser:
        """Return the recogniser that reads rows as the model's training did.

        `keeps_raw_prompts` matters only for a model that this package didn't train. A `prompt` column then stays plain
        text, as benchmarks expect, and isn't put through the chat template.
        """
        chat_template = self._chat_template_setting(keeps_raw_prompts)
        return TaskRecogniser(self.task, format, self.data, chat_template)

    def format(self, kind: type[Format], max_length: int | None = None) -> Format:
        """Return a kind of row, set up for this model. Making one probes the chat template, so each is kept."""
        if (kind, max_length) not in self._formats:
            self._formats[kind, max_length] = self._make_format(kind, max_length)
        return self._formats[kind, max_length]

    def usable_examples(
        self, examples: Iterable[Example], format: Format, counts: RowCounts, skip_bad_rows: bool
    ) -> Iterator[Example]:
        """Yield those of the examples that the model can be asked, tokenised, and add all of them to `counts`."""
        for example in self.tokenise(examples, format, counts.notes):
            counts.add(example, format, skip_bad_rows)
            if not example.problem:
                yield example

    def _recognise_and_tokenise(
        self, rows: Iterable[Row], recogniser: Recogniser, guard: RowGuard | None
    ) -> list[Example]:
        if guard:
            recogniser.images.finder = guard.finder
        examples = list(recogniser.examples(rows, set()))
        for example in examples:
            if guard and not example.problem:
                guard.check(example)
        return list(self.tokenise(examples, recogniser.format))

    def _chat_template_setting(self, keeps_raw_prompts: bool) -> str:
        """Return the value of --chat_template by which the same rows become chats as in the model's training."""
        if self.data.chat_template != "auto":
            return self.data.chat_template
        if self.task.prompt_format == "plain" or (keeps_raw_prompts and not self.task.prompt_format):
            return "auto"
        return "tokenizer" if self.trained_as == "chat" else "messages"

    def _rows_from_python(self, rows: Any) -> Iterator[Row]:
        """Read the argument of `predict` exactly as a file with those rows would be read."""
        if isinstance(rows, str | Mapping):
            raise Refusal("predict takes a list of rows, and returns a list of results. Put a single row into a list.")
        is_table = hasattr(rows, "itertuples") or hasattr(rows, "column_names")  # a DataFrame or a Dataset
        typed_prompts = set()
        if not is_table:
            rows = list(rows)
            typed_prompts = {index for index, row in enumerate(rows) if isinstance(row, str)}
            rows = [self.text_row(row) if isinstance(row, str) else row for row in rows]
        read_rows = enumerate(read_python_data(PythonValue(FROM_PYTHON, rows)))
        return (row if index in typed_prompts else self.mapped(row) for index, row in read_rows)

    def _with_lone_text_as_prompt(self, row: Row) -> Row:
        """Return a row whose only column is "text", such as a line of a .txt file, with that text as its prompt."""
        fields = row.fields
        if not isinstance(fields, dict) or fields.keys() != {"text"} or self.data.columns:
            return row
        template_columns = Composer(self.prompt_template).prompt_columns
        if any(has_column(fields, name) for name in template_columns):
            return row
        return row._replace(fields={self.prompt_column: fields["text"]})

    def _fields_of_chat(self, row: Row) -> dict[str, Any]:
        """Return the columns for a chat. A model that wasn't trained on chats gets only the last message of it."""
        if not isinstance(row.fields, dict):
            raise row.fields
        turns = as_messages(row.fields.get("messages"), "messages")
        if not turns or turns[-1]["role"] not in ("user", "tool"):
            raise BadRow("the last of the messages must be the user's, or a tool's result")

        has_images = any(turn.get(key) for turn in turns for key in (IMAGE_PARTS, "images", "image_files"))
        if turns[-1]["role"] == "user" and not (has_images or turns[-1]["content"].strip()):
            raise BadRow("the user's last message is empty")
        if self.trained_as == "chat" or has_images or row.fields.get("tools"):
            return row.fields
        system_prompt = turns[0]["content"] if turns[0]["role"] == "system" else ""
        return {self.prompt_column: turns[-1]["content"], "system": system_prompt}

    # From questions to answers.

    def decoding(self, temperature: float = 0.0) -> Decoding:
        """Return how the model answers by its task and the user's settings."""
        if temperature < 0:
            raise Refusal("--temperature can't be negative. Pass 0 for greedy answers, or a higher number to sample.")
        return Decoding(
            max_new_tokens=self.args.max_new_tokens,
            temperature=temperature,
            seed=self.args.seed,
            labels=self.labels,
            min_probability=self.min_probability,
        )

    def queries(
        self, questions: Sequence[Question], temperature: float = 0.0, num_samples: int = 1, first_number: int = 0
    ) -> list[Query]:
        """Return `num_samples` queries for each question. The questions are numbered from `first_number`."""
        decoding = self.decoding(temperature)
        return [
            Query(question, decoding, number, sample, num_samples)
            for number, question in enumerate(questions, first_number)
            for sample in range(num_samples)
        ]

    def results(self, examples: Sequence[Example], temperature: float = 0.0) -> list[Result]:
        """Return the result of each example from `read_rows`."""
        usable = [example for example in examples if not example.problem]
        if self.writes_text:
            questions = [question_from_prompt(example) for example in usable]
            found = [answer.to_json() for answer in self.answer(self.queries(questions, temperature))]
        else:
            found = self.reward_results(usable)
        in_order = iter(found)
        return [unanswered_result(example) if example.problem else next(in_order) for example in examples]

    # What a local and a served model each do in their own way.

    def answer(self, queries: Sequence[Query]) -> list[Answer]:
        """Return an answer to each query, from the journal if a stopped attempt has left one there."""
        raise NotImplementedError

    def _has_saved_text(self, query: Query) -> bool:
        raise NotImplementedError

    def reward_results(self, examples: Sequence[Example]) -> list[Result]:
        """Return a reward model's score for each example's own answer."""
        raise NotImplementedError

    def tokenise(self, examples: Iterable[Example], format: Format, notes: set[str] | None = None) -> Iterator[Example]:
        """Yield each example with its `records` or its `problem`. Remarks for the data report are added to `notes`."""
        raise NotImplementedError

    def _make_format(self, kind: type[Format], max_length: int | None) -> Format:
        raise NotImplementedError

    def identity(self) -> str:
        """Return a text that changes whenever the model's weights may."""
        raise NotImplementedError

    def with_tokens(self, question: Question) -> Question:
        """Return a question whose prompt has grown by tool calls, with its tokens if the model needs them."""
        return question

    def has_room_for_answer(self, question: Question) -> bool:
        return True

    def has_broken_off_answers(self) -> bool:
        """Return whether any answer so far is missing because a server failed, and not because it refused the row."""
        return False

    def release(self) -> None:
        """Free the memory of the weights. They are loaded again if they are needed."""


def unanswered_result(example: Example) -> Result:
    """Return what `predict` gives for an unusable row, such as a blank one: {"answer": "", "missing": REASON}."""
    return Answer.none(str(example.problem)).to_json()


def count_tool_calls(question: Question) -> int:
    """Return the number of tool calls in the chat that a question continues."""
    if isinstance(question.prompt, str):
        return 0
    return sum(len(turn.get("tool_calls", ())) for turn in question.prompt)
