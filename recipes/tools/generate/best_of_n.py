"""Sample several answers to each prompt and score them. Keep all, the best, or the best and the worst as a pair.

The answers are saved in the journal as they come, like any others, so an interrupted command goes on where it was.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recipes.compat.best_of_n import FinishedPart, finished_part, forget_progress
from recipes.data.encode import json_digest
from recipes.data.questions import Question, question_from_prompt
from recipes.data.rows import expected_calls
from recipes.data.tools import load_tools
from recipes.data.types import Example
from recipes.inference.answers import Answer
from recipes.inference.local import LocalModel
from recipes.inference.model import Model, Result, unanswered_result
from recipes.scoring.base import Scorer
from recipes.scoring.rewards import comparable_scores
from recipes.scoring.scorers import Scoring
from recipes.scoring.settings import JudgeArguments
from recipes.storage.outputs import OutputFile
from recipes.tools.generate.finished_job import outcomes_of_finished_job, record_finished_job
from recipes.tools.generate.settings import BestOfArguments
from trainers.runtime.console import progress, say

_PROMPTS_SCORED_AT_A_TIME = 8
_WRITTEN = "written"


class _Sample(NamedTuple):
    answer: Answer
    scores: dict[str, float]  # by the scorer's name
    score: float | None  # their weighted sum. None if no scorer applied, or a reward model couldn't read the answer.


class _Kept(NamedTuple):
    outcome: str  # what became of a prompt, as the end of the sentence "3 prompts ..."
    rows: list[Result]


def sampling_temperature(given_temperature: float, num_samples: int) -> float:
    """Return --temperature if it is set. Otherwise return 1 for several samples, and 0 (greedy) for a single one."""
    if given_temperature:
        return given_temperature
    return 1.0 if num_samples > 1 else 0.0


def best_of_n(
    model: Model,
    examples: list[Example],
    options: BestOfArguments,
    temperature: float,
    judge: JudgeArguments,
    output: OutputFile | None,
) -> list[Result]:
    """Sample and score answers to all prompts, write or print the rows that --keep selects, and return those rows."""
    # The answers are written freely, even if a row has choices and its one answer is greedy.
    questions = [question_from_prompt(example)._replace(choices=()) for example in examples if not example.problem]
    scorers = _load_scorers(model, questions, options, judge)

    file = output.path if output and (output.path.is_file() or not output.path.exists()) else None  # and not a pipe
    job = ""
    finished = FinishedPart()
    if file:
        identity = _identity(model, questions, scorers, options, temperature)
        asked = [(example.row.get("chat_template_kwargs"), str(example.problem)) for example in examples]
        job = json_digest([identity, asked, model.labels, model.min_probability])
        earlier_outcomes = outcomes_of_finished_job(file, job)
        if earlier_outcomes is not None:
            say(f"All {len(examples):,} prompts are done already.")
            _print_outcomes(file, earlier_outcomes)
            return [json.loads(line) for line in file.read_bytes().splitlines()]
        finished = finished_part(file, identity)
    if finished.prompts:
        say(f"Resuming: {finished.prompts:,} of {len(questions):,} prompts are done already.")

    waiting = questions[finished.prompts :]
    answers = model.answer(model.queries(waiting, temperature, options.num_samples, first_number=finished.prompts))
    samples = iter(_scored_samples(waiting, answers, scorers, options))

    rows = list(finished.rows)
    outcomes = Counter(finished.outcomes)
    for example in examples[finished.prompts :]:
        kept = _unusable(example, options) if example.problem else _select(example, next(samples), options)
        outcomes[kept.outcome] += 1
        rows += [{"row": example.location} | row for row in kept.rows]

    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    if output:
        output.write(line + "\n" for line in lines)
    elif lines:
        say("\n".join(lines))
    if file:
        if not model.has_broken_off_answers():
            record_finished_job(file, job, outcomes)
        forget_progress(file)
        _print_outcomes(file, outcomes)
    return rows


def _print_outcomes(file: Path, outcomes: Mapping[str, int]) -> None:
    say(f"Saved to {file}")
    for outcome, count in outcomes.items():
        say(f"  {count:,} prompts {outcome}")


def _load_scorers(
    model: Model, questions: list[Question], options: BestOfArguments, judge: JudgeArguments
) -> list[Scorer]:
    """Load the scorers of --reward_funcs, and try them before any answer is sampled."""
    if not (options.reward_funcs and questions):
        return []
    scoring = Scoring(
        options.reward_funcs,
        questions,
        model.tokenizer,
        model.args,
        cache_dir=None,
        flag="--reward_funcs",
        judge=judge,
        has_tool_functions=bool(load_tools(model.data.tools).functions),
    )
    scoring.check(())
    scoring.use_journal(model.journal)
    return scoring.scorers


def _scored_samples(
    questions: list[Question], answers: list[Answer], scorers: list[Scorer], options: BestOfArguments
) -> list[list[_Sample]]:
    """Return each question's samples with their scores. `answers` has those of one question after another."""
    count = options.num_samples
    question_of_answer = [question for question in questions for _ in range(count)]
    weights = options.reward_weights or [1.0] * len(scorers)

    samples: list[_Sample] = []
    batch_size = _PROMPTS_SCORED_AT_A_TIME * count
    for start in progress(range(0, len(answers), batch_size), "scoring"):
        batch = slice(start, start + batch_size)
        samples += _score_batch(question_of_answer[batch], answers[batch], scorers, weights)
    for scorer in scorers:
        scorer.finish()
    return [samples[start : start + count] for start in range(0, len(samples), count)]


def _score_batch(
    questions: list[Question], answers: list[Answer], scorers: list[Scorer], weights: Sequence[float]
) -> list[_Sample]:
    """Score some answers. One that a server didn't give gets no scores."""
    given = [index for index, answer in enumerate(answers) if not answer.missing]
    scores_by_index = {}
    if given:  # A user's function may not expect empty lists.
        all_scores = comparable_scores(scorers, [questions[i] for i in given], [answers[i] for i in given], {})
        scores_by_index = dict(zip(given, all_scores, strict=True))

    samples = []
    for index, answer in enumerate(answers):
        scores = scores_by_index.get(index, {})
        total = sum(weight * scores.get(scorer.name, 0) for scorer, weight in zip(scorers, weights, strict=True))
        is_unscored = bool(scorers) and not scores
        samples.append(_Sample(answer, scores, None if is_unscored else total))
    return samples


# Selecting what is written.


def _unusable(example: Example, options: BestOfArguments) -> _Kept:
    """Return what is kept of a row that can't be asked: its reason with --keep all, and otherwise nothing."""
    if options.keep == "all":
        row = {"prompt": example.prompt} | unanswered_result(example)
        return _Kept("written without an answer, as the row can't be used", [row])
    return _Kept("left out, as the row can't be used", [])


def _select(example: Example, samples: list[_Sample], options: BestOfArguments) -> _Kept:
    """Return the rows that --keep selects from one prompt's samples."""
    has_no_answer = all(sample.answer.missing for sample in samples)
    if options.keep == "all":
        outcome = "written without an answer, as the server gave none" if has_no_answer else _WRITTEN
        return _Kept(outcome, [_row_of_sample(example, sample, options) for sample in samples])
    if has_no_answer:
        return _Kept("left out, as the server gave no answer", [])

    non_empty = [sample for sample in samples if sample.answer.content.strip() or sample.answer.tool_calls]
    usable = [sample for sample in non_empty if sample.score is not None]
    # Training on a truncated answer would teach the model to stop in the middle.
    complete = [sample for sample in usable if not sample.answer.is_cut]
    if not complete:
        return _Kept("left out, as each answer was empty, unscored or cut at --max_new_tokens", [])

    best = max(complete, key=_score_of)
    worst = min(usable, key=_score_of)
    if options.min_score is not None and _score_of(best) < options.min_score:
        return _Kept("left out, as the best answer is below --min_score", [])
    is_tie = _score_of(best) <= _score_of(worst)

    # The example's row has the prompt together with any tools and chat template arguments.
    if options.keep == "best":
        row = example.row | {"completion": _as_completion(example, best)}
        if options.reward_funcs:
            row["score"] = best.score
        return _Kept("written, though all answers scored the same" if is_tie and len(samples) > 1 else _WRITTEN, [row])
    if is_tie:
        return _Kept("left out, as no answer scored less than the best", [])
    pair = {"chosen": _as_completion(example, best), "rejected": _as_completion(example, worst)}
    return _Kept(_WRITTEN, [example.row | pair | {"chosen_score": best.score, "rejected_score": worst.score}])


def _row_of_sample(example: Example, sample: _Sample, options: BestOfArguments) -> Result:
    row = {"prompt": example.prompt} | sample.answer.to_json() | {"cut": sample.answer.is_cut}
    if options.reward_funcs:
        row |= {"score": sample.score, "scores": sample.scores}
    return row


def _score_of(sample: _Sample) -> float:
    assert sample.score is not None
    return sample.score


def _as_completion(example: Example, sample: _Sample) -> Any:
    """Return an answer as a training row has it: as a turn after a chat, and as text after a text."""
    return [sample.answer.message()] if example.is_chat else sample.answer.text


def _identity(
    model: Model, questions: list[Question], scorers: list[Scorer], options: BestOfArguments, temperature: float
) -> tuple[str, str]:
    """Return the digests of the job and of its scorers' imports. Release 0.1.0 recorded its progress under these."""
    scorer_identities = [scorer.identity() for scorer in scorers]
    asked: list[object] = []
    for question in questions:
        fields = (question.location, question.prompt, question.prompt_ids, question.reference, question.columns)
        asked.append((*fields, question.tools) if question.tools else fields)
    if expected_calls.SCORER in scorer_identities:
        asked.append([question.calls for question in questions])

    dtype = model.options.dtype if isinstance(model, LocalModel) else None
    inference_settings = vars(model.args) | {"per_device_eval_batch_size": model.args.fixed_batch_size}
    settings = [vars(options), inference_settings, temperature, dtype]
    job_digest = json_digest([model.identity(), asked, scorer_identities, settings])
    return job_digest, json_digest([scorer.imports() for scorer in scorers])
