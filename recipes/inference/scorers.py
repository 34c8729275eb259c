"""All that judges an answer: a built-in, a function with the signature of TRL's reward functions, or a reward model."""

import asyncio
import copy
import importlib
import inspect
import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from pickle import PicklingError
from typing import Any

import trl.rewards
from accelerate.utils import patch_environment
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase, TrainerState

from recipes.config.arguments import DataArguments
from recipes.config.values import PythonValue
from recipes.data.encode import digest, encode_chunk
from recipes.data.examples import new_turn
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.questions import Question
from recipes.data.rows import Encoded, Example, Item, Row
from recipes.inference.matching import is_exact_match, is_valid_json, json_fields, right_fields
from recipes.inference.saved_model import SavedModel, UseArguments
from trainers.models.source import SCORE_HEAD, digest_files
from trainers.runtime.console import notice
from trainers.runtime.errors import Refusal, RunFailure
from trainers.runtime.processes import random_state_kept
from trainers.runtime.sharding import whole_models

Scores = dict[str, float]  # of one answer, by metric. One that doesn't apply to it is left out
HELP = (
    "exact_match, json_valid, field_accuracy, one of trl.rewards, FILE.py:FUNCTION, module.function, or a reward model."
)
_MOST_FIELDS = 20
_STAND_IN = "It is 1."  # to try a function on a row without an answer
_BUILT_IN = ("exact_match", "json_valid", "field_accuracy")
_TRL_REWARDS = [name for name in trl.rewards.__all__ if not name.endswith("_rewards")]  # those are its modules


class SampledText(str):
    """An answer together with the tokens that it was sampled as, which tokenising it again may not give."""

    ids: list[int]


class Scorer:
    name: str
    applies_to_all = False  # then an answer without its score can't be compared with the others
    # What a trainer passes to reward functions beside the rows.
    context: Mapping[str, Any] = {
        "trainer_state": TrainerState(),
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        return [self.name]

    def identity(self) -> str:
        """Changes when its scores may."""
        return self.name

    def check(self, questions: Sequence[Question]) -> None:
        """Raise `Refusal` for what can be seen without a model's answers."""

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Scores]:
        raise NotImplementedError

    def load(self) -> None:
        """Do now what the first call would have to."""

    def release(self) -> None:
        """Give back the memory that scoring took."""


class BuiltIn(Scorer):
    def __init__(self, name: str, judge: Callable[[str, str], bool]) -> None:
        self.name, self.judge = name, judge

    def check(self, questions: Sequence[Question]) -> None:
        if not any(map(self._applies, questions)):
            raise Refusal(
                f"{self.name} needs rows with a right answer. Name their column with --answer_columns, or use another "
                "scorer."
            )

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Scores]:
        return [
            {self.name: self.judge(answer, question.reference)} if self._applies(question) else {}
            for question, answer in zip(questions, answers, strict=True)
        ]

    def _applies(self, question: Question) -> bool:
        return self.judge is not is_exact_match or bool(question.reference.strip())


class FieldAccuracy(Scorer):
    """The share of a JSON reference's fields that are right, and each of the commonest fields by itself."""

    name = "field_accuracy"

    def metrics(self, questions: Sequence[Question]) -> list[str]:
        fields = dict.fromkeys(field for question in questions for field in json_fields(question.reference))
        return [self.name, *(f"{self.name}/{field}" for field in list(fields)[:_MOST_FIELDS])]

    def check(self, questions: Sequence[Question]) -> None:
        if len(self.metrics(questions)) == 1:
            raise Refusal("field_accuracy needs answers that are JSON objects. Use exact_match for others.")

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Scores]:
        shown, results = set(self.metrics(questions)), []
        for question, answer in zip(questions, answers, strict=True):
            right = {f"{self.name}/{field}": hit for field, hit in right_fields(answer, question.reference).items()}
            scores: Scores = {self.name: sum(right.values()) / len(right)} if right else {}
            results.append(scores | {name: hit for name, hit in right.items() if name in shown})
        return results


class Function(Scorer):
    def __init__(self, function: Callable, tokenizer: PreTrainedTokenizerBase, is_from_python: bool = False) -> None:
        self.function, self.tokenizer, self.is_from_python = function, tokenizer, is_from_python
        named = getattr(function, "func", function)  # inside `functools.partial`
        self.name = getattr(named, "__name__", type(named).__name__).strip("<>")

    def identity(self) -> str:
        """Its whole file, as it may call other functions there. TRL's go by name, so that an upgrade ends no run."""
        module = getattr(getattr(self.function, "func", self.function), "__module__", None) or ""
        file = getattr(sys.modules.get(module), "__file__", None)
        # A script changes with its settings, and a notebook has no file. There the function's own content tells.
        has_file = file and module != "__main__" and not module.startswith("trl.") and Path(file).is_file()
        parts = [digest_files([Path(str(file))])] if has_file else []
        if self.is_from_python:
            try:
                parts.append(Hasher.hash(self.function))
            except (TypeError, PicklingError):
                notice(f"{self.name} holds something that can't be hashed, so a resumed run won't notice changes to it")
        return f"{self.name} ({digest(parts)[:12]})"

    def check(self, questions: Sequence[Question]) -> None:
        answer = questions[0].reference
        try:
            self(questions[:1], [answer or _STAND_IN])
        except RunFailure as error:
            tried = "the row's own answer" if answer else f"the answer {_STAND_IN!r}"
            raise Refusal(f"{error} It was tried with {tried}.") from error

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Scores]:
        try:
            values = self._values(questions, answers)
        except Exception as error:
            if len(questions) > 1:  # to find the row
                for question, answer in zip(questions, answers, strict=True):
                    self([question], [answer])
            where = questions[0].location if len(questions) == 1 else f"{len(questions):,} rows together"
            raise RunFailure(f"The scorer {self.name} failed on {where}: {_described(error)}. Correct it.") from error
        for question, value in zip(questions, values, strict=True):
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise RunFailure(
                    f"The scorer {self.name} gave {value!r:.80} for {question.location}. Have it give a finite number, "
                    "or None where it doesn't apply."
                )
        return [{} if value is None else {self.name: float(value)} for value in values]

    def _values(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Any]:
        names = dict.fromkeys(name for question in questions for name in question.columns)
        references = [question.reference for question in questions]
        arguments: dict[str, Any] = {"reference": references, "solution": references}  # TRL's own take the latter
        arguments |= {name: [question.columns.get(name) for question in questions] for name in names}
        arguments |= {
            "prompts": [question.prompt for question in questions],
            "completions": [
                str(answer) if isinstance(question.prompt, str) else [new_turn("assistant", str(answer))]
                for question, answer in zip(questions, answers, strict=True)
            ],
            "completion_ids": [
                answer.ids
                if isinstance(answer, SampledText)
                else self.tokenizer.encode(answer, add_special_tokens=False)
                for answer in answers
            ],
        }
        arguments = copy.deepcopy(arguments) | dict(self.context)  # the rows serve every evaluation
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        values = self.function(**arguments)
        values = _plain(asyncio.run(values) if inspect.iscoroutine(values) else values)
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            raise ValueError(f"it must return a list with a number for each completion, and returned {values!r:.80}")
        return list(map(_plain, values))


class RewardModel(Scorer):
    applies_to_all = True

    def __init__(self, name: str, use: UseArguments, cache_dir: str | None) -> None:
        self.model = SavedModel(name, use, DataArguments(name, cache_dir=cache_dir))
        self.name = re.sub(r"[^\w.-]", "_", Path(self.model.source.name).name)
        if self.model.source.head is not SCORE_HEAD:
            raise Refusal(f"{name} is a language model, and gives no score. Train a reward model: `recipes reward`.")
        if self.model.source.adapter is None and self.model.source.config.num_labels != 1:
            raise Refusal(f"{name} is a classifier with several labels, and gives no single score.")
        self.model.pick_dtype(wants_exact=False)
        self._answers = self._too_long = self._noticed = 0

    def identity(self) -> str:
        return self.model.source.identity()

    def check(self, questions: Sequence[Question]) -> None:
        self._records(questions[:1], [questions[0].reference])

    def __call__(self, questions: Sequence[Question], answers: Sequence[str]) -> list[Scores]:
        records = self._records(questions, answers)
        self._count(len(answers), too_long=len(answers) - len(records))
        self.load()
        with random_state_kept():
            found = self.model.scores(self.model.format(ScoredAnswers), list(records.values()))
        scores = {index: sides[0]["score"] for index, sides in zip(records, found, strict=True)}
        for index, score in scores.items():
            if not math.isfinite(score):
                raise RunFailure(f"The reward model {self.name} gave {score} for {questions[index].location}.")
        return [{self.name: scores[index]} if index in scores else {} for index in range(len(answers))]

    def load(self) -> None:
        # Under FSDP only the main process would get the weights.
        with whole_models(), patch_environment(fsdp_cpu_ram_efficient_loading=False), random_state_kept():
            self.model.model  # noqa: B018

    def release(self) -> None:
        self.model.release()

    def _count(self, answers: int, too_long: int) -> None:
        self._answers += answers
        self._too_long += too_long
        if self._too_long > 10 * self._noticed:
            self._noticed = self._too_long
            notice(
                f"{self._too_long:,} of {self._answers:,} answers so far are too long for the {self.model.positions:,} "
                f"positions of {self.name}, and are left out. Ask for shorter answers, or use another reward model"
            )

    def _records(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[int, Any]:
        """In the reward model's own format, by the answer's index. One that is too long for it has none."""
        format = self.model.format(ScoredAnswers, self.model.positions)
        items = []
        for question, answer in zip(questions, answers, strict=True):
            prompt = question.prompt
            if not isinstance(prompt, str) and self.model.trained_as != "chat":
                prompt = "\n\n".join(message["content"] for message in prompt)
            # The answer is put in afterwards: a row with an empty one would be dropped, and that deserves a score.
            row = Row(question.location, {self.model.prompt_column: prompt, "completion": "?"})
            [(location, example)] = self.model.recogniser(format).items([row], set())
            if isinstance(example, Example):
                example.answers = [[new_turn("assistant", answer)] if example.is_chat else answer]
            items.append(Item(location, example))
        outcomes, _ = encode_chunk(format, items)
        return {index: one.records[0] for index, one in enumerate(outcomes) if isinstance(one, Encoded)}


class Scoring:
    """The scorers that `names` stand for, on these questions."""

    def __init__(
        self,
        names: Sequence[str],
        questions: Sequence[Question],
        tokenizer: PreTrainedTokenizerBase,
        use: UseArguments,
        cache_dir: str | None,
        flag: str = "--metrics",
    ) -> None:
        if not questions:
            raise Refusal(f"{flag} needs eval rows with a prompt and a right answer. Add some, or leave it out.")
        self.questions, self.flag = questions, flag
        self.scorers = [_scorer(name, tokenizer, use, cache_dir) for name in names]
        self.metrics = [metric for scorer in self.scorers for metric in scorer.metrics(questions)]

    def check(self, taken: Sequence[str]) -> None:
        """`taken` are the names that are reported anyway."""
        for name in self.metrics:
            if name in taken or self.metrics.count(name) > 1:
                raise Refusal(f"{self.flag}: two results would be named {name}. Rename the scorer, or leave one out.")
        for scorer in self.scorers:
            scorer.check(self.questions)

    def scores(self, answers: Sequence[str]) -> list[Scores]:
        with random_state_kept():
            columns = []
            for scorer in self.scorers:
                columns.append(scorer(self.questions, answers))
                scorer.release()  # the room may be needed for training
        return [{name: value for scores in row for name, value in scores.items()} for row in zip(*columns, strict=True)]

    def means(self, answers: Sequence[str], state: TrainerState) -> dict[str, float]:
        for scorer in self.scorers:
            scorer.context = {**scorer.context, "trainer_state": state}
        rows, means = self.scores(answers), {}
        for name in self.metrics:
            if not (values := [row[name] for row in rows if name in row]):
                raise RunFailure(f"The scorer {name} applied to none of the {len(rows):,} answers. Correct it.")
            means[name] = sum(values) / len(values)
        return means


def _scorer(name: str, tokenizer: PreTrainedTokenizerBase, use: UseArguments, cache_dir: str | None) -> Scorer:
    built_in = [
        BuiltIn("exact_match", is_exact_match),
        BuiltIn("json_valid", lambda answer, _: is_valid_json(answer)),
        FieldAccuracy(),
    ]
    if isinstance(name, PythonValue):
        return Function(name.value, tokenizer, is_from_python=True)
    if found := next((scorer for scorer in built_in if scorer.name == name), None):
        return found
    if (short := name.removeprefix("trl.rewards.")) in _TRL_REWARDS:
        return Function(_trl_reward(short, use.max_new_tokens), tokenizer)
    if match := re.fullmatch(r"(.+\.py):(\w+)", name):
        return Function(_function(match[1], match[2]), tokenizer)
    if names_a_model(name):
        return RewardModel(name, use, cache_dir)
    if not name.endswith(".py") and (match := re.fullmatch(r"([\w.]+)[.:](\w+)", name)):
        return Function(_function(match[1], match[2]), tokenizer)
    raise Refusal(f"{name} is no scorer. Name {HELP}")


def names_a_model(name: str) -> bool:
    if isinstance(name, PythonValue) or name in (*_BUILT_IN, *_TRL_REWARDS) or re.search(r"\.py(:\w+)?$", name):
        return False
    return "/" in name or Path(name).expanduser().is_dir()


def _trl_reward(name: str, longest: int) -> Callable:
    """Those that are made by a `get_` function are fitted to the `longest` answer."""
    function = getattr(trl.rewards, name)
    if not name.startswith("get_"):
        return function
    lengths = {"max_len": longest, "max_completion_len": longest, "soft_punish_cache": max(longest // 5, 1)}
    return function(**{key: value for key, value in lengths.items() if key in inspect.signature(function).parameters})


def _function(module: str, name: str) -> Callable:
    try:
        loaded = _file_module(Path(module).expanduser().resolve()) if module.endswith(".py") else _module(module)
    except Exception as error:
        raise Refusal(f"Can't load the scorer's {module}: {_described(error)}.") from error
    if not callable(function := getattr(loaded, name, None)):
        raise Refusal(f"{module} has no function {name}.")
    return function


def _module(name: str) -> Any:
    if str(Path.cwd()) not in sys.path:  # as under `python -m`
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _file_module(path: Path) -> Any:
    return _loaded_file(path, path.read_bytes())


@cache
def _loaded_file(path: Path, content: bytes) -> Any:
    """Once for each content, as it may load a model of its own."""
    sys.path.append(str(path.parent))  # for the files beside it
    module = sys.modules[f"scorer_{path.stem}"] = type(sys)(f"scorer_{path.stem}")
    module.__file__ = str(path)
    exec(compile(content, path, "exec"), vars(module))
    return module


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")
