"""The work of `recipes chat`: read the user's messages from the terminal, and stream the model's answers to it."""

from __future__ import annotations

import io
import itertools
import json
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from recipes.config.arguments import PromptArguments
from recipes.data.questions import Question
from recipes.data.read.hub import cache_folder
from recipes.data.read.images import ImageFinder
from recipes.data.tools import load_tools
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Message, Row, new_turn
from recipes.inference.answers import Answer
from recipes.inference.local import LocalModel, use_same_dtype
from recipes.inference.opening import check_labels, open_models
from recipes.inference.queries import Listener, Query
from recipes.inference.settings import InferenceArguments, LabelArguments, ServerArguments
from recipes.inference.tool_use import answers_with_tools
from trainers.models.image_files import ImageFile, UnreadableImage
from trainers.runtime.console import has_undecoded_bytes, notice, printable, say
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.chat import ChatArguments

_HELP = (
    "Type /reset to clear the history, /exit to quit, or /image FILE to attach an image to your next message. End a "
    "line with \\ to continue on the next line."
)


def chat(
    options: ChatArguments, prompting: PromptArguments, labels: LabelArguments, inference: InferenceArguments
) -> None:
    """Load the model, and answer the user's messages until /exit or the end of the input."""
    model = _open_model(options, prompting, labels, inference)
    is_terminal = sys.stdin.isatty()
    _prepare_stdin(is_terminal)
    _ = model.model  # This loads the weights, so that the first answer doesn't have to wait for them.

    say(f"Chatting with {model.name}. {_HELP}")
    if model.system_prompt:
        say(f"System prompt: {model.system_prompt}")
    # In other commands, Ctrl-C ends the process. Here it raises KeyboardInterrupt, which cancels only one message.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    conversation = _Conversation(model, options)
    while True:
        try:
            text = _read_message(is_terminal)
            if text.strip() in ("/exit", "/quit"):
                return
            conversation.handle(text)
        except EOFError:
            say()
            return
        except KeyboardInterrupt:
            say("\n(The message was cancelled, and is not kept in the history. Press Ctrl-D to quit.)")
        except Refusal as error:
            notice(str(error))


def _open_model(
    options: ChatArguments, prompting: PromptArguments, labels: LabelArguments, inference: InferenceArguments
) -> LocalModel:
    """Return the model without loading its weights, after checking that it can chat with these settings."""
    [model] = open_models([options.model_name_or_path], inference, prompting, labels, ServerArguments())
    assert isinstance(model, LocalModel)
    if not model.writes_text:
        raise Refusal(f"{model.name} is a reward model, so it can't chat. Use `recipes generate` to score answers.")
    check_labels(model)
    model.decoding(options.temperature)  # This refuses a negative temperature.
    use_same_dtype([model])
    model.is_long_lived = True

    if not _sees_history(model):
        notice(f"{model.name} was trained on single prompts, so it answers each message without the earlier ones.")
    model.notice_missing_tools()
    # Making a trial prompt refuses tools that can't be shown to this model now, instead of at every message.
    model.prompt_ids([new_turn("user", "Hi")])
    return model


def _sees_history(model: LocalModel) -> bool:
    return model.trained_as == "chat" and not model.labels


def _prepare_stdin(is_terminal: bool) -> None:
    """Make `input` tolerate bytes that it can't decode, and give it line editing in a terminal."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        # An invalid byte then loses only the message that it is in, which `_read_message` refuses.
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # Importing it is what turns line editing on.


def _read_message(is_terminal: bool) -> str:
    """Read the user's next message from standard input. A line that ends in a backslash continues on the next line."""
    text = input("\n> " if is_terminal else "")
    while text.endswith("\\"):
        next_line = input("  " if is_terminal else "")
        text = text.removesuffix("\\") + "\n" + next_line
    if has_undecoded_bytes(text):
        encoding = sys.stdin.encoding
        raise Refusal(
            f"Your message was skipped, because it is not valid {encoding} text. Set the encoding of your terminal or "
            f"input file to {encoding}."
        )
    return text


class _Conversation:
    """The state of a chat: its history, and the images that are waiting for the user's next message."""

    def __init__(self, model: LocalModel, options: ChatArguments) -> None:
        self.model = model
        self.options = options
        self.history: list[Message] = []
        self.pending_images: list[ImageFile] = []
        # An answer's number determines its random draws. It keeps counting after /reset, so that answers don't repeat.
        self._answer_numbers = itertools.count()

    def handle(self, text: str) -> None:
        """Run the user's input if it is /help, /reset or /image, and otherwise have the model answer it."""
        words = text.split()
        if not words:
            return
        if words in (["/help"], ["/?"]):
            say(_HELP)
        elif words == ["/reset"]:
            self.history = []
            self.pending_images = []
            say("Starting over.")
        elif words[0] == "/image":
            path = text.strip().removeprefix("/image").strip(" '\"")
            self.pending_images.append(_find_image(path, self.model))
        else:
            turn = _user_turn(text, self.pending_images)
            self.pending_images = []
            self._answer(turn)

    def _answer(self, user_turn: Message) -> None:
        """Print the model's answer to a new turn, running any tool calls on the way, and add it all to the history."""
        model = self.model
        turns, question = _fit_into_context([*self.history, user_turn], model)
        tools = load_tools(model.data.tools)

        max_rounds = self.options.max_tool_calling_iterations
        [answer] = answers_with_tools([question], tools.functions, max_rounds, self._stream_answer, _print_tool_result)
        if tools.functions and (answer.tool_calls or answer.has_unreadable_call):
            notice(
                f"The model's last tool call was not run, because it reached the limit of {max_rounds} rounds. Raise "
                "--max_tool_calling_iterations to allow more."
            )

        if _sees_history(model):
            self.history = [*turns, *answer.turns, answer.message()]

    def _stream_answer(self, questions: list[Question]) -> list[Answer]:
        """Generate and print one answer. `answers_with_tools` calls this for each round, with a single question."""
        model = self.model
        [question] = questions
        question = model.with_tokens(question)
        if not model.has_room_for_answer(question):
            raise Refusal(
                "The tools' results fill the model's context and leave no room for an answer. Your message is not "
                "kept in the history."
            )
        decoding = model.decoding(self.options.temperature)
        return model.answer([Query(question, decoding, next(self._answer_numbers), listener=_AnswerPrinter())])


class _AnswerPrinter(Listener):
    """Prints an answer while it is being written, with control characters escaped and any reasoning in <think> tags."""

    wants_text = True

    def __init__(self) -> None:
        self._is_in_reasoning = False

    def on_text(self, reasoning: str, content: str) -> None:
        if reasoning and not self._is_in_reasoning:
            self._print("<think>\n")
            self._is_in_reasoning = True
        self._print(reasoning)
        if content:
            self._end_reasoning()
        self._print(content)

    def on_answer(self, answer: Answer) -> None:
        """End the line, after a label's probability or the tool calls."""
        self._end_reasoning()
        choice = answer.choice
        if choice and choice.unsure_label:
            self._print(f"(no label: the likeliest, {choice.unsure_label}, has only {choice.probability:.3f})")
        elif choice:
            self._print(f" ({choice.probability:.3f})")
        elif answer.missing:
            self._print(f"(no answer: {answer.missing})")

        calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.tool_calls]
        separator = "\n" if calls and answer.content else ""
        self._print(separator + "\n".join(calls) + "\n")

    def _end_reasoning(self) -> None:
        if self._is_in_reasoning:
            self._print("\n</think>\n")
            self._is_in_reasoning = False

    def _print(self, text: str) -> None:
        print(printable(text), end="", flush=True)


def _find_image(path: str, model: LocalModel) -> ImageFile:
    """Return the local image file that /image names, after checking that the model's processor accepts it."""
    if model.processor is None:
        raise Refusal(f"{model.name} takes only text, so no image can be attached.")
    try:
        image = ImageFinder(cache_folder(None), may_fetch=False).file(path, ".")
        model.processor.expansion(image)
    except (BadRow, UnreadableImage) as error:
        raise Refusal(f"The image was not attached: {error}.") from None
    return image


def _user_turn(text: str, images: list[ImageFile]) -> Message:
    """Return the user's message as a chat turn. Its images go before the text, unless that places them by <image>."""
    if not images:
        return new_turn("user", text)
    if IMAGE_PLACEHOLDER not in text:
        text = IMAGE_PLACEHOLDER * len(images) + text
    return new_turn("user", text) | {"image_files": images}


def _fit_into_context(turns: list[Message], model: LocalModel) -> tuple[list[Message], Question]:
    """Drop the oldest exchanges until the model has room to answer, and return the remaining turns and their question.

    Raise `Refusal` if even the last turn alone is too long.
    """
    context_length = model.args.max_length or model.positions
    room_for_answer = min(model.args.max_new_tokens, context_length // 2)
    max_prompt_length = context_length - room_for_answer
    while True:
        question = model.read_chat(Row("Your message", {"messages": turns}), max_length=sys.maxsize)
        if len(question.prompt_ids) <= max_prompt_length:
            return turns, question
        if len(turns) == 1:
            raise Refusal(
                f"Your message was skipped, because it makes a prompt of {len(question.prompt_ids):,} tokens, and the "
                f"model only has room for {max_prompt_length:,}. Send a shorter message."
            )
        notice("The chat is too long for the model's context, so its oldest message and answer are forgotten.")
        second_user_turn = next(index for index in range(1, len(turns)) if turns[index]["role"] == "user")
        turns = turns[second_user_turn:]


def _print_tool_result(call: dict[str, Any] | None, result: str) -> None:
    """Print a tool call with its result. For a call that couldn't be parsed, `call` is None, and `result` the error."""
    if not call:
        say(f"  {result}")
        return
    arguments = ", ".join(f"{name}={value!r}" for name, value in call["arguments"].items())
    say(f"  {call['name']}({arguments}) -> {result}")
