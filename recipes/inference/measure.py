"""One model's results on each row of a data set, and the metrics that they add up to."""

from collections.abc import Sequence
from dataclasses import replace

from recipes.data.encode import kept_rows
from recipes.data.formats.base import Format, Result, column
from recipes.data.read.sources import unused_files
from recipes.data.report import RowCounts
from recipes.data.selection import Selection, select
from recipes.data.shapes import Recogniser
from recipes.inference.saved_model import SavedModel
from recipes.intervals import Estimate, share
from trainers.generation import is_exact_match
from trainers.runtime.errors import Refusal


class Measurement:
    """The rows are read at once, in the first of `formats` that claims them. The weights load in `results`."""

    def __init__(self, model: SavedModel, formats: Sequence[type[Format]]) -> None:
        self.model = model
        fitting = (kind for kind in formats[:-1] if self._fits(model.format(kind)))
        self.format = model.format(next(fitting, formats[-1]))
        selection, counts = self._selection(self.format), RowCounts()
        # Each document is cut into blocks by itself, so that it is one unit of the intervals.
        self.rows = [
            (row, record)
            for row in kept_rows(selection.items(counts.notes), self.format, counts, model.data.skip_bad_rows)
            for record in self.format.assemble(row.records)
        ]
        counts.examples = len(self.rows)
        counts.check(self.format, model.data.max_dropped_fraction)
        self.summary = counts.summary(selection.label, self.format)
        self.files, self.unused_files = selection.files(), unused_files(selection.sources)

    def results(self, reference: SavedModel | None, wants_answers: bool) -> list[Result]:
        format, records = self.format, [record for _, record in self.rows]
        scores = self.model.scores(format, records)
        answers = self._answers() if wants_answers else {}
        del self.model.model  # to make room for the reference
        baselines = reference.scores(format, records) if reference else None
        return [
            {"row": row.location, "prompt_key": row.example.prompt_key()}
            | format.measure(record, scores[index], baselines[index] if baselines else None)
            | answers.get(index, {})
            for index, (row, record) in enumerate(self.rows)
        ]

    def metrics(self, results: list[Result]) -> dict[str, Estimate]:
        found = self.format.metrics(results, seed := self.model.use.seed)
        if answered := [result for result in results if "exact_match" in result]:
            found["exact_match"] = share(column(answered, "exact_match"), column(answered, "prompt_key"), seed)
        return found

    def _answers(self) -> dict[int, Result]:
        """By the index of each record that has a right answer to compare with."""
        targets = {
            index: (row, record)
            for index, (row, record) in enumerate(self.rows)
            if any(record is asked for asked in self.format.answered(row.records))
        }
        answers = self.model.answers([self.format.prompt_and_answer(record)[0] for _, record in targets.values()])
        references = [self.format.reference_answer(row.example, record, row.reply) for row, record in targets.values()]
        return {
            index: {"answer": answer, "exact_match": is_exact_match(answer, reference)}
            for index, answer, reference in zip(targets, answers, references, strict=True)
        }

    def _fits(self, format: Format) -> bool:
        try:
            start = replace(self._selection(format), limit=100, eval_fraction=None).items(set())
            return format.claims([item.example for item in start])
        except Refusal:  # --columns may name a field of another format; any other fault shows again with the last
            return False

    def _selection(self, format: Format) -> Selection:
        """The eval rows if there are any, and otherwise the data set itself."""
        args = self.model.data
        # Strings are templated, or not, as they were in training.
        as_trained = {"chat": "tokenizer", "question": "messages"}.get(self.model.record.prompt_format or "", "auto")
        template = as_trained if args.chat_template == "auto" else args.chat_template
        train, held = select(args, Recogniser(format, args.columns or {}, template), self.model.use.seed, True)
        if not (chosen := held or train):
            raise Refusal("Name the data with --dataset_name.")
        return replace(chosen, limit=min(filter(None, (args.max_eval_samples, chosen.limit)), default=None))
