"""Talk to a model in the terminal, as it was trained. /reset starts over, and /exit or Ctrl-D ends."""

import io
import itertools
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import TextStreamer

from recipes.config.arguments import AskArguments
from recipes.config.command import Command
from recipes.config.values import setting
from recipes.data.questions import Question
from recipes.data.read.hub import cache_folder
from recipes.data.read.images import ImageFinder
from recipes.data.tools import load_tools
from recipes.data.types import IMAGE, BadRow, Message, images_in, new_turn
from recipes.inference.answers import Answer
from recipes.inference.model import InferenceArguments
from recipes.inference.saved_model import SavedModel
from recipes.inference.tool_use import answers_with_tools
from trainers.models.generation_config import all_end_token_ids
from trainers.models.heads import LM_HEAD
from trainers.models.image_files import ImageFile, UnreadableImage
from trainers.runtime.console import has_undecoded_bytes, notice, printable, say
from trainers.runtime.errors import Refusal

_HELP = "/reset starts over, /exit ends, and a line that ends in \\ goes on. /image FILE goes with your next line."


@dataclass
class ChatArguments:
    model_name_or_path: str = setting("", "A model, an adapter, a run or a checkpoint.")
    temperature: float = setting(0.0, "Sample at this temperature. By default answers are greedy.")
    max_tool_calling_iterations: int = setting(
        5, "The most rounds of tool calls for one of your turns (5).", "positive"
    )


class _Printer(TextStreamer):
    """Prints an answer as it is written, without its end token."""

    def __init__(self, model: SavedModel) -> None:
        super().__init__(model.tokenizer, skip_prompt=True)
        self._ends = all_end_token_ids(model.model.generation_config, model.tokenizer)

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def _chat(options: ChatArguments, asking: AskArguments, args: InferenceArguments) -> None:
    model = SavedModel(options.model_name_or_path, args, asking)
    if model.source.head is not LM_HEAD:
        raise Refusal(f"{model.name} is a reward model. `recipes generate` has it score answers.")
    if options.temperature < 0:
        raise Refusal("--temperature takes a number from 0 up.")
    model.pick_dtype(wants_exact=False)
    if model.trained_as != "chat":
        notice(f"{model.name} was not trained on chats, so each line is answered by itself")
    model.notice_missing_tools()
    model.prompt_ids([new_turn("user", "Hi")])  # tools that can't be shown to it are refused now
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):  # so that a wrong byte costs its line alone
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing
    _ = model.model
    say(f"{model.name}. {_HELP}")
    if model.system_prompt:
        say(f"System prompt: {model.system_prompt}")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    history: list[Message] = []
    images: list[ImageFile] = []
    answer_numbers = itertools.count()  # Each answer is sampled with other random numbers, also after /reset.
    while True:
        try:
            text = _read_turn(is_terminal)
            if text.strip() in ("/exit", "/quit"):
                return
            if text.strip() in ("/help", "/?"):
                say(_HELP)
            elif text.strip() == "/reset":
                history, images = [], []
                say("Starting over.")
            elif text.split()[:1] == ["/image"]:
                images.append(_image(text.strip().removeprefix("/image").strip(" '\""), model))
            elif text.strip():
                turn, images = _turn(text, images), []
                history = _answered([*history, turn], model, options, answer_numbers)
        except EOFError:
            return say()
        except KeyboardInterrupt:
            say("\n(Left out. Ctrl-D ends.)")
        except Refusal as error:
            notice(str(error))


def _image(path: str, model: SavedModel) -> ImageFile:
    if model.processor is None:
        raise Refusal(f"{model.name} takes only text")
    try:
        file = ImageFinder(cache_folder(None), may_fetch=False).file(path, ".")
        model.processor.expansion(file)
    except (BadRow, UnreadableImage) as error:
        raise Refusal(str(error)) from None
    return file


def _turn(text: str, images: list[ImageFile]) -> Message:
    if not images:
        return new_turn("user", text)
    return new_turn("user", text if IMAGE in text else IMAGE * len(images) + text) | {"image_files": images}


def _answered(
    turns: list[Message], model: SavedModel, options: ChatArguments, answer_numbers: Iterator[int]
) -> list[Message]:
    """The chat after the answer, and after any calls and results on the way to it."""

    def ask(questions: list[Question]) -> list[Answer]:
        [question] = questions
        question = model.with_tokens(question)
        if len(question.prompt_ids) >= model.positions:
            raise Refusal("the tools' results leave no room for an answer, so this turn is left out")
        if model.trained_as != "chat" and not images_in(turns):
            question = question._replace(prompt=turns[-1]["content"])
        return model.answers([question], options.temperature, next(answer_numbers), _Printer(model))

    turns, ids = _fitted(turns, model)
    schemas, functions = load_tools(model.data.tools)
    question, rounds = Question("", turns, ids, "", {}, schemas or None), options.max_tool_calling_iterations
    [answer] = answers_with_tools([question], functions, rounds, ask, _show_result)
    if functions and (answer.tool_calls or answer.has_unreadable_call):
        notice(f"that call is not run: {rounds} rounds is the most that --max_tool_calling_iterations allows")
    return [*turns, *answer.turns, answer.message()] if model.trained_as == "chat" else []


def _show_result(call: dict[str, Any] | None, result: str) -> None:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call["arguments"].items()) if call else ""
    say(f"  {call['name']}({arguments}) -> {result}" if call else f"  {result}")


def _read_turn(is_terminal: bool) -> str:
    text = input("\n> " if is_terminal else "")
    while text.endswith("\\"):
        text = text[:-1] + "\n" + input("  " if is_terminal else "")
    if has_undecoded_bytes(text):
        raise Refusal(f"that is not {sys.stdin.encoding} text, and is left out. Set the terminal or the file to that")
    return text


def _fitted(turns: list[Message], model: SavedModel) -> tuple[list[Message], list[int]]:
    """The latest turns that leave room for an answer, and their tokens."""
    room = model.positions - min(model.args.max_new_tokens, model.positions // 2)
    while len(ids := model.prompt_ids(turns)) > room:
        if len(turns) == 1:
            raise Refusal(f"that has {len(ids):,} tokens, and there is room for {room:,}")
        notice("the oldest exchange no longer fits, and is forgotten")
        turns = turns[next(index for index, turn in enumerate(turns) if index and turn["role"] == "user") :]
    return turns, ids


_CLASSES = (ChatArguments, AskArguments, InferenceArguments)
_ALSO_SHOWN = (
    "system_prompt", "system_prompt_file", "tools", "chat_template", "chat_template_kwargs", "max_new_tokens", "dtype",
)  # fmt: skip
COMMAND = Command("chat MODEL", __doc__, "chat outputs/sft", _CLASSES, _chat, _ALSO_SHOWN)
main = COMMAND.main

if __name__ == "__main__":
    main()
