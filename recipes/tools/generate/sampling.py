"""Best-of-n sampling in `recipes generate`: write the results a batch at a time, and resume after an interruption."""

import json

from recipes.data.encode import json_digest
from recipes.data.questions import Question
from recipes.data.rows import calls
from recipes.evaluation.best_of_n import BestOf
from recipes.inference.saved_model import SavedModel
from recipes.storage.outputs import AppendedFile, OutputFile
from recipes.tools.generate.results import Result
from trainers.runtime.console import notice, say


def sampling_temperature(given_temperature: float, num_samples: int) -> float:
    """Return --temperature if it is set. Otherwise return 1 for several samples, and 0 (greedy) for a single one."""
    if given_temperature:
        return given_temperature
    return 1.0 if num_samples > 1 else 0.0


def sample_answers(sampler: BestOf, output: OutputFile | None) -> list[Result]:
    """Sample and score answers to all prompts, write or print the rows that --keep selects, and return those rows."""
    if output is None:
        return _sample_without_resuming(sampler, pipe=None)
    is_pipe = output.path.exists() and not output.path.is_file()
    if is_pipe:
        return _sample_without_resuming(sampler, pipe=output)
    return _sample_to_file(sampler, output)


def _sample_without_resuming(sampler: BestOf, pipe: OutputFile | None) -> list[Result]:
    """Sample all batches and return their rows. Write them to `pipe` at the end, or without one, print each batch."""
    batch_texts = []
    for batch in sampler.batches():
        batch_texts.append(batch.lines)
        if pipe is None and batch.lines:
            say(batch.lines.removesuffix("\n"))
    if pipe:
        pipe.write(batch_texts)
    # `splitlines` would also split at the Unicode line separators that an answer may contain.
    return [json.loads(line) for line in "".join(batch_texts).split("\n") if line]


def _sample_to_file(sampler: BestOf, output: OutputFile) -> list[Result]:
    """Append each batch's rows to the output file, and return all of its rows.

    If the same command was interrupted earlier, resume after the prompts that it finished.
    """
    model = sampler.model
    prompt_count = len(sampler.rows)
    identity = _sampling_identity(sampler)
    imports_digest = json_digest([scorer.imports() for scorer in sampler.scorers])
    file = AppendedFile(output.path, identity, imports_digest)
    with file.opened():
        if file.done:
            say(f"Resuming: {file.done:,} of {prompt_count:,} prompts are done already.")
        for batch in sampler.batches(file.done):
            file.has_gaps = model.has_broken_off_answers()
            file.add(batch.lines, batch.prompts_done, batch.outcomes)
            say(f"Finished {file.done:,} of {prompt_count:,} prompts.")

    say(f"Saved to {output.path}")
    for outcome, count in file.outcomes.items():
        say(f"  {count:,} prompts {outcome}")
    if file.has_gaps:
        model.journal.is_needed_again = True
        notice(
            "Some answers are missing, because the server failed to finish them on every try. Run the same command "
            "again to request only the missing answers."
        )
    return [json.loads(line) for line in output.path.read_bytes().splitlines()]


def _sampling_identity(sampler: BestOf) -> str:
    """Return a digest of all that determines the output file: the model, the prompts, the scorers and the settings.

    An unfinished file is resumed only if it was started with the same digest, so its parts must not change between
    releases.
    """
    model = sampler.model
    scorer_identities = [scorer.identity() for scorer in sampler.scorers]

    questions = [_identifying_fields(question) for question in sampler.questions]
    if calls.SCORER in scorer_identities:
        expected_calls = tuple(question.calls for question in sampler.questions)
        questions.append(expected_calls)

    dtype = model.options.dtype if isinstance(model, SavedModel) else None
    inference_settings = vars(model.args) | {"per_device_eval_batch_size": model.args.fixed_batch_size}
    settings = [vars(sampler.options), inference_settings, sampler.temperature, dtype]
    return json_digest([model.identity(), questions, scorer_identities, settings])


def _identifying_fields(question: Question) -> tuple[object, ...]:
    """Return the fields of a question that go into the digest by which an unfinished output file is recognised."""
    fields = (question.location, question.prompt, question.prompt_ids, question.reference, question.columns)
    if question.tools:
        return (*fields, question.tools)
    return fields
