"""Score with a Python function that has the signature of TRL's reward functions."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainerState

from recipes.config.code import awaited, described
from recipes.config.code_identity import code_hashes, imports_hash
from recipes.data.encode import json_digest
from recipes.data.questions import Question
from recipes.data.types import new_turn
from recipes.inference.answers import Answer
from recipes.scoring.arguments import CompletionWriter, columns_of, parsed_completion, prompts_of
from recipes.scoring.base import PER_ANSWER_CONTEXT, Context, Scorer, Scores, without_reasoning
from recipes.scoring.final_answers import boxed_reference
from trainers.runtime.errors import Refusal, RunFailure, Stopped

_TRIAL_ANSWER = "It is 1."  # to try a function on a row that has no answer of its own
_LARGEST_SCORE = 1e100
_HASH_LENGTH = 12


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


# What a function gets, outside training, for the arguments that only a trainer has.
_CONTEXT_OUTSIDE_TRAINING = {"trainer_state": TrainerState(), "log_extra": _do_nothing, "log_metric": _do_nothing}


class Function(Scorer):
    """The function gets what TRL's trainers would pass it, and also `reference` and `parsed_completions`."""

    def __init__(
        self, function: Callable, tokenizer: PreTrainedTokenizerBase | None, is_from_python: bool = False
    ) -> None:
        """`is_from_python` says that the caller passed the function itself, and not the name of its file."""
        self.function = function
        self.tokenizer = tokenizer
        self.is_from_python = is_from_python
        self._unwrapped = getattr(function, "func", function)  # the function inside a `functools.partial`
        self.name = getattr(self._unwrapped, "__name__", type(self._unwrapped).__name__).strip("<>")
        self._writer = CompletionWriter(tokenizer)
        self._column_names: dict[str, None] = {}  # an ordered set

    def prepare(self, questions: Sequence[Question], has_tool_functions: bool) -> None:
        """Note all columns of the data, since one batch may lack some, and whether TRL would parse tool calls."""
        self._column_names = dict.fromkeys(name for question in questions for name in question.columns)
        self._writer = CompletionWriter(self.tokenizer, has_tool_functions)

    def imports(self) -> str:
        """Return a hash of the user's modules that the function's file imports, or "" if it has no file."""
        return imports_hash(self.function)[:_HASH_LENGTH]

    def identity(self) -> str:
        """Return the function's name with a hash of its code."""
        hashes = code_hashes(self.function, self.name, self.is_from_python)
        return f"{self.name} ({json_digest(hashes)[:_HASH_LENGTH]})"

    def source_hashes(self) -> list[str]:
        """Return a hash of the function's file. For one from a notebook or the main script, return its own source."""
        hashes = code_hashes(self.function, self.name, is_from_python=False)
        if not hashes:
            with suppress(OSError, TypeError):  # Python has no source for it.
                hashes = [inspect.getsource(self._unwrapped)]
        return hashes

    def check(self, questions: Sequence[Question]) -> None:
        """Call the function on the first row, so that a mistake in it shows before any answer is generated."""
        if self.tokenizer is None and "completion_ids" in inspect.signature(self.function).parameters:
            raise Refusal(
                f"The scorer {self.name} takes completion_ids, but a served model returns only text. Remove that "
                "parameter, or the scorer."
            )
        question = questions[0]
        trial_answer = Answer.from_text(question.reference or _TRIAL_ANSWER)._replace(tool_calls=question.calls or ())
        try:
            self([question], [trial_answer], {})
        except RunFailure as error:
            has_own_answer = question.reference or question.calls
            tried = "the row's own answer" if has_own_answer else f"the answer {_TRIAL_ANSWER!r}"
            raise Refusal(f"{error} The scorer was tried with {tried}.") from error

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> list[Scores]:
        """Call the user's function and return each answer's scores. If it fails, raise `RunFailure` with the row."""
        try:
            values = self._call_function(questions, answers, context)
        except Stopped:  # a signal
            raise
        except (Exception, SystemExit) as error:  # Code that the function runs may call sys.exit().
            if len(questions) > 1:
                self._raise_for_failing_row(questions, answers, context)
            where = questions[0].location if len(questions) == 1 else f"{len(questions):,} rows together"
            raise RunFailure(
                f"The scorer {self.name} failed on {where}: {described(error)}. Fix the function, unless the error was "
                "temporary, and then run the command again."
            ) from error
        return [self._as_scores(value, question) for question, value in zip(questions, values, strict=True)]

    def _raise_for_failing_row(
        self, questions: Sequence[Question], answers: Sequence[Answer], context: Context
    ) -> None:
        """Score each row alone, so that the error names the row that causes it. Return if none does."""
        for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
            row_context = {name: [context[name][index]] for name in PER_ANSWER_CONTEXT if name in context}
            self([question], [answer], {**context, **row_context})

    def _as_scores(self, value: object, question: Question) -> Scores:
        """Return what the function gave one answer as its scores, or raise `RunFailure` if it isn't a number."""
        if value is None:
            return {}
        # NaN fails the comparison too.
        if isinstance(value, int | float | Fraction) and -_LARGEST_SCORE <= value <= _LARGEST_SCORE:
            return {self.name: float(value)}
        shown = f"a number beyond {_LARGEST_SCORE:g}" if isinstance(value, int) else f"{value!r:.80}"
        raise RunFailure(
            f"The scorer {self.name} gave {shown} for {question.location}. It must return a finite number for each "
            "answer, or None where it doesn't apply."
        )

    def _call_function(
        self, questions: Sequence[Question], answers: Sequence[Answer], context: Context
    ) -> list[object]:
        """Call the function with those arguments that it accepts, and return one value for each answer."""
        arguments = self._arguments(questions, answers, context)
        parameters = inspect.signature(self.function).parameters
        takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not takes_any_keyword:
            arguments = {name: value for name, value in arguments.items() if name in parameters}

        values = _to_python(awaited(self.function(**arguments)))
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            raise ValueError(f"it must return a list with a number for each completion, but returned {values!r:.80}")
        return [_to_python(value) for value in values]

    def _arguments(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> dict[str, Any]:
        """Return every keyword argument that the function may take.

        A column of the data replaces an argument of the same name that this package adds, but never one of TRL's.
        """
        self._column_names |= dict.fromkeys(name for question in questions for name in question.columns)
        additions = {
            "reference": [question.right_answer for question in questions],
            "solution": [question.right_answer for question in questions],  # Most rewards for TRL take this name.
            "parsed_completions": list(map(parsed_completion, questions, answers)),
        }
        if "completions" in context:  # A trainer has sampled the answers.
            of_trl = {name: context[name] for name in ("prompts", "completions", "completion_ids")}
        else:
            of_trl = {
                "prompts": prompts_of(questions),
                "completions": list(map(self._writer.completion, questions, answers)),
                "completion_ids": list(map(self._writer.completion_ids, questions, answers)),
            }
        # These are copies, since a function may change what it gets, and the next one needs the same rows.
        return {
            **copy.deepcopy(additions),
            **columns_of(questions, self._column_names),
            **_CONTEXT_OUTSIDE_TRAINING,
            **context,
            **copy.deepcopy(of_trl),
        }


class TrlReward(Function):
    """A function of `trl.rewards`. Like every scorer that is offered by name, it judges by the row's reference."""

    def _arguments(self, questions: Sequence[Question], answers: Sequence[Answer], context: Context) -> dict[str, Any]:
        """Return the function's keyword arguments, with `solution` boxed and every completion as messages."""
        arguments = super()._arguments(questions, answers, context)
        arguments["solution"] = [boxed_reference(without_reasoning(question.right_answer)) for question in questions]
        # These functions read only messages, and would fail on the answer to a plain prompt.
        arguments["completions"] = [
            [new_turn("assistant", completion)] if isinstance(completion, str) else completion
            for completion in arguments["completions"]
        ]
        return arguments


def _to_python(value: object) -> object:
    """Convert an array, tensor or scalar of NumPy or PyTorch to a Python list or number."""
    return value.tolist() if hasattr(value, "tolist") else value
