"""`--metrics`: at each evaluation, answer every eval prompt and score the answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.config.settings import Settings
from recipes.config.values import setting
from recipes.core.hooks import Hooks
from recipes.core.metrics import Metric
from recipes.data.questions import Question
from recipes.data.rows import expected_calls
from recipes.data.tools import load_tools
from recipes.features.samples import SampleArguments
from recipes.scoring.settings import LABEL_ACCURACY, SCORER_CHOICES, JudgeArguments
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from recipes.core.job import Job
    from recipes.data.load import Data
    from recipes.data.splits.base import Split
    from recipes.scoring.base import Scorer
    from recipes.scoring.scorers import Scoring

_DEFAULT_MAX_NEW_TOKENS = 256
_TRAINER_METRICS = ("loss", "runtime", "samples")  # A scorer can't have one of these names.


@dataclass
class MetricsArguments(JudgeArguments, SampleArguments):
    """The settings of any recipe in which one of TRL's trainers teaches a model to answer prompts."""

    metrics: list[str] | None = setting(
        None,
        f"At each evaluation, answer all eval prompts and score the answers with these scorers: {SCORER_CHOICES}",
        "may_change",
        "needs_eval_data",
    )

    @property
    def generates_answers(self) -> bool:
        return self.generate_during_eval or bool(self.metrics)

    @property
    def scorer_names(self) -> list[str]:
        """All scorers that the run uses."""
        return self.metrics or []

    def check(self, settings: Settings) -> None:
        """Check the judge's settings against the scorers, and refuse LoRA on lm_head."""
        super().check(settings)
        self.check_judge(self.scorer_names)

        lora_targets = settings.model.lora_target_modules or []
        if isinstance(lora_targets, str):
            lora_targets = [lora_targets]
        if "lm_head" in lora_targets:
            raise Refusal(
                "TRL's trainers don't support LoRA on lm_head. Remove it from --lora_target_modules. To train that "
                "layer in full, pass --lora_modules_to_save lm_head."
            )


class ScoreAnswers(Hooks):
    settings_group = MetricsArguments

    def metrics_for(self, settings: Settings, data: Data, own: tuple[Metric, ...]) -> tuple[Metric, ...]:
        """Return the recipe's `own` metrics, followed by a classifier's accuracy and the --metrics."""
        if not (_scores_answers(settings) and data.eval):
            return own
        scoring = _load_eval_scorers(settings, data, data.eval)
        scoring.check([*_TRAINER_METRICS, *(metric.name for metric in own)])

        added = []
        for name, higher_is_better in scoring.higher_is_better.items():
            is_detail = "/" in name  # such as field_accuracy/date, which gets no curve of its own
            metric = Metric(name, "table" if is_detail else "curve", higher_is_better, is_scorer=True)
            # An accuracy on few rows often ties. The later model has then seen more, and is surer of its labels.
            is_label_accuracy = bool(settings.data.label_column) and name == LABEL_ACCURACY
            added.append(metric._replace(later_wins_ties=is_label_accuracy))
        return (*own, *added)

    def callbacks(self, job: Job) -> list[TrainerCallback]:
        """Return the callback that answers and scores the eval prompts, for --metrics or a classifier."""
        settings = job.settings
        if not (_scores_answers(settings) and job.data.eval):
            return []
        from recipes.scoring.during_training import AnswersCallback

        task = job.task()
        labels = tuple(task.labels or ()) if task.is_classifier else ()
        scoring = _load_eval_scorers(settings, job.data, job.data.eval, labels)
        callback = AnswersCallback(scoring, job.data.eval.format, _max_new_tokens(settings), labels)
        callback.chooses_own_batch_size = "per_device_eval_batch_size" not in settings.given
        return [callback]


def _scores_answers(settings: Settings) -> bool:
    return bool(settings.own.metrics or settings.data.label_column)


def load_scorers(
    flag: str,
    names: Sequence[str],
    questions: list[Question],
    max_new_tokens: int,
    settings: Settings,
    data: Data,
    first_scorer: Scorer | None = None,
) -> Scoring:
    """Load the scorers that a flag names, ready to score answers to these questions."""
    from recipes.scoring.scorers import Scoring, scorer_options

    options = scorer_options(
        use_cpu=settings.training.use_cpu,
        trust_remote_code=settings.loading.trust_remote_code,
        max_new_tokens=max_new_tokens,
    )
    return Scoring(
        names,
        questions,
        data.main.format.tokenizer,
        options,
        cache_dir=settings.data.cache_dir,
        flag=flag,
        judge=settings.own,
        has_tool_functions=bool(load_tools(settings.data.tools).functions),
        first_scorer=first_scorer,
    )


def _load_eval_scorers(settings: Settings, data: Data, split: Split, labels: Sequence[str] = ()) -> Scoring:
    """Load the --metrics scorers and a classifier's accuracy, with the questions of the eval `split`."""
    from recipes.scoring.built_in import LabelAccuracy

    names = settings.own.metrics or []
    questions = split.questions
    if expected_calls.SCORER in names:  # It also scores the tool calls before a chat's last turn.
        questions = questions + split.earlier_questions
    accuracy = LabelAccuracy(labels) if settings.data.label_column else None
    return load_scorers("--metrics", names, questions, _max_new_tokens(settings), settings, data, accuracy)


def _max_new_tokens(settings: Settings) -> int:
    return settings.own.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS
