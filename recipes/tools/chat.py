"""The work of `recipes chat`: read the user's messages from the terminal, and stream the model's answers to it."""

from __future__ import annotations

import io
import itertools
import signal
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import TextStreamer

from recipes.config.arguments import AskArguments
from recipes.data.questions import Question
from recipes.data.read.hub import cache_folder
from recipes.data.read.images import ImageFinder
from recipes.data.tools import load_tools
from recipes.data.types import IMAGE_PLACEHOLDER, BadRow, Message, images_in, new_turn
from recipes.inference.answers import Answer
from recipes.inference.saved_model import SavedModel
from recipes.inference.settings import InferenceArguments
from recipes.inference.tool_use import answers_with_tools
from trainers.models.generation_config import all_end_token_ids
from trainers.models.heads import LM_HEAD
from trainers.models.image_files import ImageFile, UnreadableImage
from trainers.runtime.console import has_undecoded_bytes, notice, printable, say
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.chat import ChatArguments

_HELP = (
    "Type /reset to clear the history, /exit to quit, or /image FILE to attach an image to your next message. End a "
    "line with \\ to continue on the next line."
)


def chat(options: ChatArguments, prompting: AskArguments, inference: InferenceArguments) -> None:
    """Load the model, and answer the user's messages until /exit or the end of the input."""
    model = _open_model(options, prompting, inference)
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


def _open_model(options: ChatArguments, prompting: AskArguments, inference: InferenceArguments) -> SavedModel:
    """Return the model without loading its weights, after checking that it can chat with these settings."""
    model = SavedModel(options.model_name_or_path, inference, prompting)
    if model.source.head is not LM_HEAD:
        raise Refusal(f"{model.name} is a reward model, so it can't chat. Use `recipes generate` to score answers.")
    if options.temperature < 0:
        raise Refusal("--temperature can't be negative. Pass 0 for greedy answers, or a higher number to sample.")

    model.pick_dtype(wants_exact=False)
    if model.trained_as != "chat":
        notice(f"{model.name} was not trained on chats, so it answers each message without seeing the earlier ones.")
    model.notice_missing_tools()
    # Making a trial prompt refuses tools that can't be shown to this model now, instead of at every message.
    model.prompt_ids([new_turn("user", "Hi")])
    return model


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

    def __init__(self, model: SavedModel, options: ChatArguments) -> None:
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
        turns, prompt_ids = _fit_into_context([*self.history, user_turn], model)
        tools = load_tools(model.data.tools)
        question = Question(
            location="", prompt=turns, prompt_ids=prompt_ids, reference="", columns={}, tools=tools.schemas or None
        )

        max_rounds = self.options.max_tool_calling_iterations
        generate = partial(self._stream_answer, turns)
        [answer] = answers_with_tools([question], tools.functions, max_rounds, generate, _print_tool_result)
        if tools.functions and (answer.tool_calls or answer.has_unreadable_call):
            notice(
                f"The model's last tool call was not run, because it reached the limit of {max_rounds} rounds. Raise "
                "--max_tool_calling_iterations to allow more."
            )

        if model.trained_as == "chat":  # Any other model sees only the current message, so it needs no history.
            self.history = [*turns, *answer.turns, answer.message()]

    def _stream_answer(self, turns: list[Message], questions: list[Question]) -> list[Answer]:
        """Generate and print one answer. `answers_with_tools` calls this for each round, with a single question.

        `turns` is the chat up to the user's latest message, without this answer's tool calls and their results.
        """
        model = self.model
        [question] = questions
        question = model.with_tokens(question)
        if len(question.prompt_ids) >= model.positions:
            raise Refusal(
                "The tools' results fill the model's context and leave no room for an answer. Your message is not "
                "kept in the history."
            )
        if model.trained_as != "chat" and not images_in(turns):
            # A prompt that is text makes the answer be read as plain text, and not as a turn of the chat template.
            question = question._replace(prompt=turns[-1]["content"])
        return model.answers([question], self.options.temperature, next(self._answer_numbers), _AnswerPrinter(model))


class _AnswerPrinter(TextStreamer):
    """Prints an answer while it is being generated, without its end token and with control characters escaped."""

    def __init__(self, model: SavedModel) -> None:
        super().__init__(model.tokenizer, skip_prompt=True)
        self._end_token_ids = all_end_token_ids(model.model.generation_config, model.tokenizer)

    def put(self, value: torch.Tensor) -> None:
        """Take the prompt's token ids in the first call and one new token in each later call. Skip an end token."""
        if self.next_tokens_are_prompt or value.item() not in self._end_token_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """Print the next piece of the answer at once, made safe for the terminal."""
        print(printable(text), end="\n" if stream_end else "", flush=True)


def _find_image(path: str, model: SavedModel) -> ImageFile:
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


def _fit_into_context(turns: list[Message], model: SavedModel) -> tuple[list[Message], list[int]]:
    """Drop the oldest exchanges until the model has room to answer, and return the remaining turns and their token ids.

    Raise `Refusal` if even the last turn alone is too long.
    """
    room_for_answer = min(model.args.max_new_tokens, model.positions // 2)
    max_prompt_length = model.positions - room_for_answer
    prompt_ids = model.prompt_ids(turns)
    while len(prompt_ids) > max_prompt_length:
        if len(turns) == 1:
            raise Refusal(
                f"Your message was skipped, because it makes a prompt of {len(prompt_ids):,} tokens, and the model "
                f"only has room for {max_prompt_length:,}. Send a shorter message."
            )
        notice("The chat is too long for the model's context, so its oldest message and answer are forgotten.")
        second_user_turn = next(index for index in range(1, len(turns)) if turns[index]["role"] == "user")
        turns = turns[second_user_turn:]
        prompt_ids = model.prompt_ids(turns)
    return turns, prompt_ids


def _print_tool_result(call: dict[str, Any] | None, result: str) -> None:
    """Print a tool call with its result. For a call that couldn't be parsed, `call` is None, and `result` the error."""
    if not call:
        say(f"  {result}")
        return
    arguments = ", ".join(f"{name}={value!r}" for name, value in call["arguments"].items())
    say(f"  {call['name']}({arguments}) -> {result}")
