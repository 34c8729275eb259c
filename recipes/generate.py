"""Answer prompts in the format that the model was trained in. A reward model scores answers instead."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from recipes.command import command
from recipes.config.arguments import DataArguments, setting
from recipes.config.flags import describe_flags, parse_dataclasses
from recipes.config.values import instantiate
from recipes.data.encoders import AnswerEncoder, ScoredPairEncoder
from recipes.data.read.sources import Source, find_collection
from recipes.data.rows import BadRow, Dropped, Encoded, Example, Row
from recipes.files import refuse_unless_replaceable, write_text
from recipes.inference.saved_model import SavedModel, UseArguments
from trainers.generation import generate_answers
from trainers.runtime.console import say
from trainers.runtime.errors import Refusal


@dataclass
class GenerateArguments:
    model_name_or_path: str | None = setting(None, "A model, an adapter, a run or a checkpoint.")
    prompt: list[str] | None = setting(None, "One or more prompts, each in quotes.")
    answer: list[str] | None = setting(None, "For a reward model: one or more answers to the one prompt.")
    dataset_name: str | None = setting(
        None, "A file of rows as in training, with or without answers, or of one prompt a line."
    )
    dataset_eval_split: str = setting("train", "The split, in a folder or on the hub.")
    max_eval_samples: int | None = setting(None, "Read only the first N rows.")
    columns: dict | None = setting(None, "Columns that aren't recognised: prompt=question.")
    chat_template: str = setting("auto", "As in training. By default, what the model was trained with.")
    temperature: float = setting(0.0, "Sample at this temperature. By default answers are greedy.")
    output_file: str | None = setting(None, "Also write the results to this JSON Lines file.")


_CLASSES = (GenerateArguments, UseArguments)
_HELP = f"""usage: recipes generate [--config FILE.yaml] [--name value ...]

{__doc__}

Example:
  recipes generate --model_name_or_path outputs/sft --prompt "What is 17 + 25?"

{describe_flags(_CLASSES, dict.fromkeys([*GenerateArguments.__annotations__, "max_new_tokens", "dtype"]))}

--help-all lists the rest."""


def _generate(options: GenerateArguments, use: UseArguments) -> None:
    if not options.model_name_or_path or bool(options.prompt) == bool(options.dataset_name):
        raise Refusal("Give --model_name_or_path, and either --prompt or --dataset_name.")
    subject = SavedModel(options.model_name_or_path, use, instantiate(DataArguments, vars(options)))
    scores = subject.origin.is_reward_model
    if options.prompt and (scores != bool(options.answer) or (scores and len(options.prompt) > 1)):
        raise Refusal("A reward model takes one --prompt and one or more --answer; a language model only --prompt.")
    if options.temperature < 0 or (scores and options.temperature):
        raise Refusal("--temperature takes a number from 0 up, and only for a language model.")
    if options.output_file and not Path(options.output_file).absolute().parent.is_dir():
        raise Refusal(f"The folder of {options.output_file} doesn't exist. Make it first.")
    if options.output_file:
        refuse_unless_replaceable("--output_file", options.output_file, ("row",))
    examples = list(_examples(subject, options))
    results = list(_scores(subject, examples) if scores else _answers(subject, examples, options.temperature))
    if options.output_file:
        lines = (json.dumps(result, ensure_ascii=False) + "\n" for result in results)
        write_text(Path(options.output_file), "".join(lines))
    for result in results:
        if scores:
            say(f"{result['score']:+.4f}  {_gist(result['answer'])}")
        else:
            say(result["answer"] if len(results) == 1 else f"> {_gist(result['prompt'])}\n{result['answer']}\n")


def _examples(subject: SavedModel, options: GenerateArguments) -> Iterator[tuple[str, Example]]:
    scores = subject.origin.is_reward_model
    trained_as = subject.about.get("prompt_format", "chat" if subject.tokenizer.chat_template else "plain")
    choice = options.chat_template
    if choice == "auto":
        choice = "tokenizer" if trained_as == "chat" else "messages"
    recognise, pairs = subject.recogniser(False, choice), subject.recogniser(True, choice)
    prompt_column = "question" if trained_as == "question" else "prompt"
    if options.dataset_name:
        source = Source(find_collection(options.dataset_name), options.dataset_eval_split)
        rows = list(islice(source.rows(set(), recognise.is_known), options.max_eval_samples))
    else:
        answers = [{"completion": answer} for answer in options.answer or ()] or [{}]
        rows = [
            Row("--prompt", {prompt_column: prompt, **answer}) for prompt in options.prompt or () for answer in answers
        ]
    for place, fields in rows:
        try:
            if isinstance(fields, BadRow):
                raise fields
            if not scores and fields.keys() == {"text"}:
                fields = {prompt_column: fields["text"]}
            example = (pairs if scores and pairs.fits(fields) else recognise)(fields, set(), needs_answer=scores)
        except BadRow as error:
            raise Refusal(f"{place}: {error}.") from None
        if isinstance(example, Dropped):
            raise Refusal(f"{place}: {example.reason}. Correct or remove the row.")
        yield place, example


def _answers(subject: SavedModel, examples: list[tuple[str, Example]], temperature: float) -> Iterator[dict[str, Any]]:
    encoder, prompts = subject.encoder(AnswerEncoder), []
    for place, example in examples:
        try:
            prompts.append(encoder.prompt_ids(example))
        except BadRow as error:
            raise Refusal(f"{place}: {error}.") from None
        if not 0 < len(prompts[-1]) < subject.positions:
            raise Refusal(f"{place}: the prompt has {len(prompts[-1]):,} tokens, which leaves the model nothing to do.")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    use = subject.use
    answers = generate_answers(
        subject.model, subject.tokenizer, prompts, use.max_new_tokens, use.per_device_eval_batch_size, **sampling
    )
    for (place, example), answer in zip(examples, answers, strict=True):
        yield {"row": place, "prompt": example.prompt, "answer": answer}


def _scores(subject: SavedModel, examples: list[tuple[str, Example]]) -> Iterator[dict[str, Any]]:
    outcomes = subject.encoder(ScoredPairEncoder).encode([example for _, example in examples], set())
    rows, results = [], []
    for (place, example), outcome in zip(examples, outcomes, strict=True):
        if not isinstance(outcome, Encoded):
            raise Refusal(
                f"{place}: {outcome.reason + '. Raise --max_length' if isinstance(outcome, Dropped) else outcome}."
            )
        for answer, side in zip(example.answers, ("chosen_ids", "rejected_ids"), strict=False):
            rows.append(outcome.record["prompt_ids"] + outcome.record[side])
            results.append({"row": place, "prompt": example.prompt, "answer": answer, "cut": outcome.cut})
    return (result | {"score": score} for result, score in zip(results, subject.scorer.rewards(rows), strict=True))


def _gist(value: Any) -> str:
    text = " ".join(
        (value[-1]["content"] if isinstance(value, list) and isinstance(value[-1], dict) else str(value)).split()
    )
    return text if len(text) <= 100 else text[:97] + "..."


def main(argv: list[str] | None = None) -> None:
    with command():
        _generate(*parse_dataclasses(_CLASSES, argv, _HELP, "generate"))


if __name__ == "__main__":
    main()
