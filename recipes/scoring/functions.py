"""Score with a function that has the signature of TRL's reward functions."""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from pickle import PicklingError
from typing import Any

from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase, TrainerState

from recipes.config.code import awaited, described
from recipes.data.encode import digest
from recipes.data.questions import Question
from recipes.data.types import new_turn
from recipes.inference.answers import Answer
from recipes.scoring.arguments import CompletionWriter, columns_of, parsed_completion, prompts_of
from recipes.scoring.base import PER_ANSWER_CONTEXT, Context, Scorer, Scores
from recipes.scoring.imports import imported_files
from recipes.scoring.matching import boxed_reference
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure, Stopped
from trainers.runtime.files import digest_files

_TRIAL_ANSWER = "It is 1."  # to try a function on a row without an answer
_LARGEST = 1e100  # NaN is not below it either
_OUTSIDE_TRAINING = {
    "trainer_state": TrainerState(),
    **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
}


class Function(Scorer):
    """A function gets what TRL's trainers would pass it, and beside that `reference` and `parsed_completions`."""

    def __init__(
        self, function: Callable, tokenizer: PreTrainedTokenizerBase | None, is_from_python: bool = False
    ) -> None:
        self.function = function
        self.tokenizer = tokenizer
        self.is_from_python = is_from_python
        named = getattr(function, "func", function)  # inside `functools.partial`
        self.name = getattr(named, "__name__", type(named).__name__).strip("<>")
        self._writer = CompletionWriter(tokenizer)
        self._column_names: dict[str, None] = {}

    def prepare(self, questions: Sequence[Question], has_tool_functions: bool) -> None:
        """Note the data set's columns, which one batch may lack, and whether TRL would parse the answers."""
        self._column_names = dict.fromkeys(name for question in questions for name in question.columns)
        self._writer = CompletionWriter(self.tokenizer, has_tool_functions)

    @property
    def _file(self) -> Path | None:
        """None for TRL's, so that an upgrade ends no run, and for a script, which changes with its settings."""
        module = getattr(getattr(self.function, "func", self.function), "__module__", None) or ""
        file = getattr(sys.modules.get(module), "__file__", None)
        has_file = file and module != "__main__" and not module.startswith("trl.") and Path(file).is_file()
        return Path(str(file)) if has_file else None

    def imports(self) -> str:
        return digest_files(imported_files(self._file))[:12] if self._file else ""

    def identity(self) -> str:
        """Its whole file, as it may call other functions there. From Python, the function's own content too."""
        parts = [digest_files([self._file])] if self._file else []
        if self.is_from_python:
            try:
                parts.append(Hasher.hash(self.function))
            except (TypeError, PicklingError):
                notice(f"{self.name} holds something that can't be hashed, so a resumed run won't notice changes to it")
        return f"{self.name} ({digest(parts)[:12]})"

    def check(self, questions: Sequence[Question]) -> None:
        answer, calls = questions[0].reference, questions[0].calls or ()
        if self.tokenizer is None and "completion_ids" in inspect.signature(self.function).parameters:
            raise Refusal(f"The scorer {self.name} takes completion_ids, which a server doesn't show. Leave it out.")
        try:
            self(questions[:1], [Answer.from_text(answer or _TRIAL_ANSWER)._replace(tool_calls=calls)], {})
        except RunFailure as error:
            tried = "the row's own answer" if answer or calls else f"the answer {_TRIAL_ANSWER!r}"
            raise Refusal(f"{error} It was tried with {tried}.") from error

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        try:
            values = self._values(questions, answers, context)
        except Stopped:
            raise
        except (Exception, SystemExit) as error:  # code that it runs may call sys.exit()
            if len(questions) > 1:  # to find the row
                for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
                    own = {name: [context[name][index]] for name in PER_ANSWER_CONTEXT if name in context}
                    self([question], [answer], {**context, **own})
            where = questions[0].location if len(questions) == 1 else f"{len(questions):,} rows together"
            raise RunFailure(
                f"The scorer {self.name} failed on {where}: {described(error)}. Unless that was a passing fault, "
                "correct it. Then run the command again."
            ) from error
        for question, value in zip(questions, values, strict=True):
            if value is not None and not (isinstance(value, int | float | Fraction) and -_LARGEST <= value <= _LARGEST):
                shown = f"a number beyond {_LARGEST:g}" if isinstance(value, int) else f"{value!r:.80}"
                raise RunFailure(
                    f"The scorer {self.name} gave {shown} for {question.location}. Have it give a finite number, "
                    "or None where it doesn't apply."
                )
        return [{} if value is None else {self.name: float(value)} for value in values]

    def _values(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Any]:
        arguments = self._arguments(questions, answers, context)
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        values = _plain(awaited(self.function(**arguments)))
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            raise ValueError(f"it must return a list with a number for each completion, and returned {values!r:.80}")
        return list(map(_plain, values))

    def _arguments(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> dict[str, Any]:
        """Return every keyword that the function may take. A column replaces a keyword that TRL doesn't have."""
        self._column_names |= dict.fromkeys(name for question in questions for name in question.columns)
        additions = {
            "reference": [question.right_answer for question in questions],
            "solution": [question.right_answer for question in questions],  # Most rewards for TRL take this name.
            "parsed_completions": list(map(parsed_completion, questions, answers)),
        }
        if "completions" in context:
            sampled = {name: context[name] for name in ("prompts", "completions", "completion_ids")}
        else:
            sampled = {
                "prompts": prompts_of(questions),
                "completions": list(map(self._writer.completion, questions, answers)),
                "completion_ids": list(map(self._writer.completion_ids, questions, answers)),
            }
        # A function may change what it is given, and the same rows serve the next function and evaluation.
        rows = copy.deepcopy(additions) | columns_of(questions, self._column_names)
        return rows | _OUTSIDE_TRAINING | dict(context) | copy.deepcopy(sampled)


class TrlReward(Function):
    """A function of `trl.rewards`. Like every scorer that is offered by name, it judges by the row's reference."""

    def _arguments(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> dict[str, Any]:
        arguments = super()._arguments(questions, answers, context)
        references = [Answer.from_text(question.right_answer).content for question in questions]
        arguments["solution"] = list(map(boxed_reference, references))
        # These functions read only messages, and would fail on the answer to a plain prompt.
        arguments["completions"] = [
            [new_turn("assistant", completion)] if isinstance(completion, str) else completion
            for completion in arguments["completions"]
        ]
        return arguments


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
