"""Answer prompts in the format that the model was trained in, or at a server. A reward model scores answers instead."""

import json
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from recipes.config.arguments import RowArguments
from recipes.config.command import Command
from recipes.config.hardware import device_type
from recipes.config.values import fields_of, instantiate, setting
from recipes.data.encode import digest
from recipes.data.formats.base import Format
from recipes.data.formats.pairs import ScoredAnswers
from recipes.data.formats.prompts import Prompts
from recipes.data.questions import prompt_question
from recipes.data.read.cells import Unreadable
from recipes.data.read.hub import cache_folder
from recipes.data.read.images import holds_image
from recipes.data.read.options import ReadOptions
from recipes.data.read.sources import Source, find_collection, unused_files
from recipes.data.report import RowCounts
from recipes.data.rows import calls
from recipes.data.types import Example, Row, new_turn, normalised
from recipes.evaluation.best_of_n import BestOf, BestOfArguments
from recipes.inference import choices
from recipes.inference.model import Choice, InferenceArguments, Model
from recipes.inference.saved_model import SavedModel
from recipes.inference.served_model import ServerArguments, open_models
from recipes.scoring.settings import JudgeArguments
from recipes.storage.journal import journal_of
from recipes.storage.outputs import AppendedFile, OutputFile, csv_lines
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import gist, notice, say
from trainers.runtime.errors import Refusal

Result = dict[str, Any]


@dataclass
class GenerateArguments:
    model_name_or_path: str = setting("", "A model, an adapter, a run, a checkpoint or a server's model.")
    prompt: list[str] | None = setting(None, "One or more prompts, each in quotes.")
    image: list[str] | None = setting(None, "One or more image files, which go with each --prompt.")
    answer: list[str] | None = setting(None, "For a reward model: one or more answers to the one prompt.")
    choices: list[str] | None = setting(None, choices.HELP)
    temperature: float = setting(0.0, "Sample at this temperature. By default answers are greedy.")
    output_file: str | None = setting(None, "Write the results here: JSON Lines, or a .csv with the input's columns.")


def _generate(
    options: GenerateArguments,
    data: RowArguments,
    best_of: BestOfArguments,
    args: InferenceArguments,
    server: ServerArguments,
    judge: JudgeArguments,
) -> list[Result]:
    judge.check_judge(best_of.reward_funcs or (), bool(server.base_url))
    if server.base_url:
        judge = judge.beside_served_model()
    if not best_of.reward_funcs:  # only a scorer asks whether the row's own answer is labelled good
        data = replace(data, columns=(data.columns or {}) | {"label": ""})
    [model] = open_models([options.model_name_or_path], args, data, server)
    _check(options, data, best_of, model)
    if data.dataset_name:
        model.use_columns_of(model.record, needs_answers=bool(best_of.reward_funcs), finds_eval_split=False)
    if isinstance(model, SavedModel):
        model.pick_dtype(wants_exact=model.writes_text and not (options.temperature or best_of.num_samples > 1))
        if model.options.dtype != "float32" and not args.dtype:
            notice(
                f"computing in {model.options.dtype} on {device_type(args.use_cpu)}; --dtype names another precision"
            )
    source = _source(data)
    inputs = source.labels() if source else []
    output = (
        OutputFile("--output_file", options.output_file, ("row",), inputs, keeps_earlier=True)
        if options.output_file
        else None
    )
    if output:
        output.check_folder()
    if output and output.is_table and best_of.is_used:
        raise Refusal(
            "Sampled and scored answers are written as JSON Lines. Name an --output_file that ends in .jsonl."
        )
    format = (
        model.format(Prompts, getattr(model, "positions", None)) if model.writes_text else model.format(ScoredAnswers)
    )
    rows, cells = _read(model, format, source, options)
    model.notice_missing_tools(rows)
    if calls.SCORER in (best_of.reward_funcs or ()):
        rows = _at_each_call(model, format, rows)
    with journal_of(*_journal_place(model, rows, output)) as model.journal:
        if best_of.is_used:
            temperature = options.temperature or (1.0 if best_of.num_samples > 1 else 0.0)
            return _sample(BestOf(model, rows, best_of, temperature, judge), output)
        by_row = _answers(model, rows, options) if model.writes_text else _scores(model, format, rows)
        results = [result for found in by_row for result in found]
        if output and output.is_table:
            output.write(
                csv_lines([_beside(own, one) for own, found in zip(cells, by_row, strict=True) for one in found])
            )
        elif output:
            output.write(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
    _show(results)
    return results


def _check(options: GenerateArguments, data: RowArguments, best_of: BestOfArguments, model: Model) -> None:
    scores = not model.writes_text
    if bool(options.prompt) == bool(data.dataset_name):
        raise Refusal("Give either --prompt or --dataset_name.")
    if options.image is not None and not (options.prompt and options.image and all(options.image)):
        raise Refusal("--image takes files, which go with --prompt. For --dataset_name, put them into a column.")
    if options.prompt and (data.prompt_template or data.answer_columns):
        raise Refusal("--prompt_template and --answer_columns are for --dataset_name. Leave them out.")
    if options.prompt and (scores != bool(options.answer) or (scores and len(options.prompt) > 1)):
        raise Refusal("A reward model takes one --prompt and one or more --answer; a language model only --prompt.")
    if options.temperature < 0 or (scores and options.temperature):
        raise Refusal("--temperature takes a number from 0 up, and only for a language model.")
    if scores and (best_of.is_used or options.choices):
        raise Refusal("--num_samples, --reward_funcs and --choices are for a language model. Leave them out.")
    if Path(options.output_file or "").suffix.lower() in (".xlsx", ".xls", ".tsv", ".parquet"):
        raise Refusal("--output_file is written as JSON Lines or CSV. Give it a name that ends in .jsonl or .csv.")
    if options.choices and (best_of.is_used or options.temperature):
        raise Refusal("With --choices the likeliest is taken. Leave --temperature, --num_samples and --keep out.")


def _at_each_call(model: Model, format: Format, rows: list[Example]) -> list[Example]:
    turns = [turn for row in rows for turn in (*calls.earlier_turns(row, row.prompt), row)]
    return list(model.kept(turns, format, RowCounts(), skips=False))


def _journal_place(model: Model, rows: list[Example], output: OutputFile | None) -> tuple[Path, Path]:
    """The journal's file, and what it is for. Without an output file it lies in the cache."""
    if output and (output.path.is_file() or not output.path.exists()):
        path = output.path.resolve()
        return WrittenFiles(path.parent).private / f"{path.name}.asked.answers", output.path
    path = cache_folder(None) / "answers" / f"{digest([model.name, [row.prompt for row in rows]])}.answers"
    return path, path


def _sample(work: BestOf, output: OutputFile | None) -> list[Result]:
    if output is None or (output.path.exists() and not output.path.is_file()):
        texts = []
        for batch in work.batches():
            texts.append(batch.lines)
            if output is None and batch.lines:
                say(batch.lines.removesuffix("\n"))
        if output:
            output.write(texts)
        return [json.loads(line) for line in "".join(texts).split("\n") if line]
    model, judges = work.model, [scorer.identity() for scorer in work.scorers]
    dtype = model.options.dtype if isinstance(model, SavedModel) else None
    args = vars(model.args) | {"per_device_eval_batch_size": model.args.fixed_batch_size}
    settings = [vars(work.options), args, work.temperature, dtype]
    questions = [question[: 6 if question.tools else 5] for question in work.questions]
    if calls.SCORER in judges:
        questions.append(tuple(question.calls for question in work.questions))
    identity = digest([model.identity(), questions, judges, settings])
    file = AppendedFile(output.path, identity, digest([scorer.imports() for scorer in work.scorers]))
    with file.opened():
        if file.done:
            say(f"{file.done:,} of {len(work.rows):,} prompts are done already")
        for batch in work.batches(file.done):
            file.has_gaps = model.has_broken_off_answers()
            file.add(batch.lines, batch.prompts_done, batch.outcomes)
            say(f"{file.done:,} of {len(work.rows):,} prompts")
    say(f"Saved to {output.path}")
    for text, count in file.outcomes.items():
        say(f"  {count:,} prompts {text}")
    if file.has_gaps:
        model.journal.is_needed_again = True
        notice("the server broke some answers off at every try. Run the same command again to ask for the missing ones")
    return list(map(json.loads, output.path.read_bytes().splitlines()))


def _answers(model: Model, rows: list[Example], options: GenerateArguments) -> list[list[Result]]:
    labels = choices.read_labels(options.choices, model.data.encoding) if options.choices else None
    if labels or (rows and all(row.choices for row in rows) and not options.temperature):
        found = list(map(_chosen, model.choose(rows, labels)))
        unmatched = sum(not (one["answer"] or "missing" in one) for one in found)
        if unmatched:
            notice(f"{unmatched:,} of the server's replies are none of the choices, so their answers are empty")
    else:
        found = [answer.to_json() for answer in model.answers(list(map(prompt_question, rows)), options.temperature)]
    return [[{"row": row.location, "prompt": row.prompt, **one}] for row, one in zip(rows, found, strict=True)]


def _chosen(choice: Choice) -> Result:
    result: Result = {"answer": choice.text.strip()} | ({"cut": True} if choice.is_cut else {})
    if choice.missing:
        result["missing"] = choice.missing
    return result if choice.probability is None else result | {"probability": choice.probability}


def _scores(model: Any, format: Format, rows: list[Example]) -> list[list[Result]]:
    return [
        [
            {"row": row.location, "prompt": row.prompt, "answer": answer, "cut": row.cut, **score}
            for answer, score in zip(row.answers, scores, strict=False)
        ]
        for row, scores in zip(rows, model.scores(format, [row.records[0] for row in rows]), strict=True)
    ]


def _beside(cells: dict[str, Any], result: Result) -> Result:
    """The input's own columns, and then the result's under names that those don't have."""
    row = {name: cell.value if isinstance(cell, Unreadable) else cell for name, cell in cells.items()}
    for name, value in result.items():
        if name in ("row", "prompt") or (name == "answer" and "score" in result):
            continue
        while name in map(normalised, row):
            name = f"model_{name}"
        row[name] = value
    return row


def _without_images(cells: dict[str, Any]) -> dict[str, Any]:
    """No cell of a spreadsheet holds one."""
    return {name: "(image)" if holds_image(value) else value for name, value in cells.items()}


def _show(results: list[Result]) -> None:
    for result in results:
        if "score" in result:
            say(f"{result['score']:+.4f}  {gist(result['answer'])}")
            continue
        lines = [f"<think>\n{result['reasoning']}\n</think>"] if "reasoning" in result else []
        lines.append(result["answer"] + (f" ({result['probability']:.3f})" if result.get("probability") else ""))
        lines += [f"(no answer: {result['missing']})"] if "missing" in result else []
        lines += [json.dumps(call, ensure_ascii=False) for call in result.get("tool_calls", ())]
        lines = list(filter(None, lines))
        say("\n".join(lines if len(results) == 1 else [f"> {gist(result['prompt'])}", *lines, ""]))
    unreadable = sum("unreadable_call" in result for result in results)
    if unreadable:
        notice(f"{unreadable:,} of {len(results):,} answers hold a tool call that can't be read")
    cut = sum(result.get("cut") is True for result in results)
    if cut and len(results) > 1:
        notice(f"{cut:,} of {len(results):,} answers were cut at --max_new_tokens; --keep best leaves such rows out")


def _source(data: RowArguments) -> Source | None:
    if not data.dataset_name:
        return None
    reading = instantiate(ReadOptions, vars(data))
    source = Source(find_collection(data.dataset_name), data.dataset_eval_split or "train", options=reading)
    for reason, files in unused_files([source]).items():
        notice(f"not read ({reason}): {', '.join(files[:10])}")
    return source


def _read(
    model: Model, format: Format, source: Source | None, options: GenerateArguments
) -> tuple[list[Example], list[dict[str, Any]]]:
    """Every row with its own columns, or a refusal: each is to get its result."""
    recogniser, prompt_column, counts = model.recogniser(format), model.prompt_column, RowCounts()
    if source:
        rows = list(islice(source.rows(counts.notes, recogniser.is_known), model.data.max_eval_samples))
        if len(rows) == model.data.max_eval_samples:
            counts.notes.add(f"only the first {len(rows):,} rows are read")
        for note in sorted(counts.notes):
            notice(note)
    else:
        answers = [{"completion": answer} for answer in options.answer or ()] or [{}]
        prompts: list[Any] = options.prompt or []
        if options.image:
            prompts = [[new_turn("user", text) | {"images": options.image}] for text in prompts]
        rows = [Row("--prompt", {prompt_column: prompt, **answer}) for prompt in prompts for answer in answers]
    cells = [_without_images(row.fields) for row in rows if isinstance(row.fields, dict)]
    takes_lines = format.model_writes_answers and not recogniser.composer.is_used  # each is then a prompt
    for _, fields, _ in rows:
        if takes_lines and isinstance(fields, dict) and fields.keys() == {"text"}:
            fields[prompt_column] = fields.pop("text")
    kept = list(model.kept(recogniser.examples(rows, set()), format, counts, skips=True))
    if counts.first_bad_row:
        raise Refusal(counts.first_bad_row)
    if not rows:
        notice(f"{model.data.dataset_name} has no rows")
    for reason, entry in counts.dropped.items():
        remedy = "Raise --max_length" if reason == "too long" else "Correct or remove the row"
        if reason == "empty prompt" and any(example.get("text") for example in cells):
            remedy = 'If the column text is the prompt, pass --prompt_template "{text}"'
        raise Refusal(f"{entry['examples'][0]}: {reason}. {remedy}.")
    return kept, cells


_EXAMPLE = 'generate outputs/sft --prompt "What is 17 + 25?"'
_CLASSES = (GenerateArguments, RowArguments, BestOfArguments, InferenceArguments, ServerArguments, JudgeArguments)
_ALSO_SHOWN = (
    "dataset_name", "dataset_eval_split", "max_eval_samples", "columns", "prompt_template", "system_prompt", "tools",
    "num_samples", "reward_funcs", "keep", "min_score", "max_new_tokens", "dtype", "base_url", "api_key_env",
    "system_prompt_file",
)  # fmt: skip
COMMAND = Command("generate MODEL", __doc__, _EXAMPLE, _CLASSES, _generate, _ALSO_SHOWN)
main, run, SETTINGS = COMMAND.main, COMMAND.run, frozenset(fields_of(COMMAND.classes))

if __name__ == "__main__":
    main()
