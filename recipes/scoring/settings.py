"""The flags of the scorers. A recipe imports these to offer --metrics, and the scorers only if that is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from recipes.config.extra_body import EXTRA_BODY_HELP, check_extra_body, is_null
from recipes.config.text_files import text_or_file
from recipes.config.values import setting
from trainers.runtime.errors import Refusal

JUDGE = "judge"  # the name of the scorer that asks a served model
LABEL_ACCURACY = "accuracy"  # the name of the metric that every classifier has
SCORER_CHOICES = (
    "exact_match, json_valid, field_accuracy, tool_call_match, judge, a function of trl.rewards, FILE.py:FUNCTION, "
    "module.function, or a reward model."
)
_JUDGE_SETTINGS = ("judge_model", "judge_base_url", "judge_rubric", "judge_rubric_file", "judge_api_key_env")


@dataclass
class JudgeArguments:
    # These may change when a run resumes. If the judge is a reward, its identity is compared instead.
    judge_model: str | None = setting(None, "The model that grades answers for the `judge` scorer.", "may_change")
    judge_base_url: str | None = setting(None, "The URL of the judge's OpenAI-compatible server.", "may_change")
    judge_rubric: str | None = setting(None, "Text that tells the judge what a good answer is.", "may_change")
    judge_rubric_file: str | None = setting(None, "A text file that contains the judge's rubric.", "may_change")
    judge_api_key_env: str | None = setting(
        None, "The name of the environment variable that holds the judge's API key.", "may_change"
    )
    max_concurrency: int = setting(
        8, "The maximum number of simultaneous requests to a server.", "positive", "may_change"
    )
    extra_body: dict | None = setting(None, EXTRA_BODY_HELP, "may_change")

    def check_judge(self, scorers: Sequence[str], has_served_model: bool = False) -> None:
        """Refuse the judge's settings if `scorers` don't include it, and refuse missing ones if they do."""
        if JUDGE in scorers:
            for name in ("judge_model", "judge_base_url"):
                if not getattr(self, name):
                    raise Refusal(f"The `judge` scorer needs --{name}.")
            check_extra_body(self.extra_body)
            self.read_rubric()
            return

        for name in _JUDGE_SETTINGS:
            if getattr(self, name):
                raise Refusal(
                    f"--{name} has no effect without the `judge` scorer. Add that scorer, or remove the flag."
                )
        if self.extra_body and not has_served_model:
            raise Refusal("--extra_body has no effect without --base_url or the `judge` scorer. Remove it.")

    def read_rubric(self) -> str:
        """Return the rubric from --judge_rubric or --judge_rubric_file. Raise `Refusal` if it is missing or empty."""
        rubric = text_or_file(self.judge_rubric, self.judge_rubric_file, "--judge_rubric")
        if rubric is None:
            raise Refusal("The `judge` scorer needs --judge_rubric or --judge_rubric_file.")
        if not rubric.strip():
            source = self.judge_rubric_file or "--judge_rubric"
            raise Refusal(f"{source} is empty. The rubric must tell the judge what a good answer is.")
        return rubric

    def beside_served_model(self) -> "JudgeArguments":
        """Return the judge's settings in a command that also asks a served model.

        --extra_body is then meant for that model. The judge only leaves out the fields that it sets to null.
        """
        nulls = {name: None for name, value in (self.extra_body or {}).items() if is_null(value)}
        return replace(self, extra_body=nulls)
