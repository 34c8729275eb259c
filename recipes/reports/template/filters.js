// What the reader has chosen, and which rows that leaves.

const view = {
  dataSetIndex: 0,
  model: null, // the index of the model whose rows are filtered and ordered
  baseline: 0,
  field: null, // which labels are shown: those of the whole answer, or of one JSON field
  outcome: "all",
  rightLabel: null,
  givenLabel: null,
  search: "",
  order: "worst",
  page: 0,
  showsAllLabels: false,
};

function currentDataSet() {
  return report.dataSets[view.dataSetIndex];
}

function scoreOf(row, model) {
  return row.cells[model]?.score ?? null;
}

function isRight(row, model) {
  return scoreOf(row, model) === 1;
}

function isWrong(row, model) {
  const score = scoreOf(row, model);
  return score !== null && score !== 1;
}

/** Return a positive number if the model's score is better than the baseline's, and 0 if either has none. */
function leadOverBaseline(row) {
  const score = scoreOf(row, view.model);
  const baselineScore = scoreOf(row, view.baseline);
  if (score === null || baselineScore === null) {
    return 0;
  }
  return currentDataSet().direction * (score - baselineScore);
}

/** Return the filters by outcome that suit the data set, by their keys. */
function outcomeFilters() {
  const hasRightAndWrong = currentDataSet().hasRightAndWrong;
  const hasBaseline = view.model !== view.baseline;
  const filters = { all: { title: "All", help: "Every row", keeps: () => true } };

  if (hasRightAndWrong) {
    filters.wrong = { title: "Wrong", help: "The model's score is below 1", keeps: (row) => isWrong(row, view.model) };
    filters.right = { title: "Right", help: "The model's score is 1", keeps: (row) => isRight(row, view.model) };
  }
  if (hasBaseline && hasRightAndWrong) {
    filters.fixed = {
      title: "Fixed",
      help: "The baseline is wrong, and the model is right",
      keeps: (row) => isWrong(row, view.baseline) && isRight(row, view.model),
    };
    filters.broken = {
      title: "Broken",
      help: "The baseline is right, and the model is wrong",
      keeps: (row) => isRight(row, view.baseline) && isWrong(row, view.model),
    };
  }
  if (hasBaseline && !hasRightAndWrong) {
    filters.better = { title: "Better", help: "Better than the baseline", keeps: (row) => leadOverBaseline(row) > 0 };
    filters.worse = { title: "Worse", help: "Worse than the baseline", keeps: (row) => leadOverBaseline(row) < 0 };
  }
  return filters;
}

function hasChosenLabels(row) {
  if (view.rightLabel === null && view.givenLabel === null) {
    return true;
  }
  const [right, given] = row.cells[view.model]?.labels?.[view.field] ?? [];
  return (
    (view.rightLabel === null || right === view.rightLabel) && (view.givenLabel === null || given === view.givenLabel)
  );
}

// Searching.

function searchWords() {
  return view.search.toLowerCase().split(/\s+/).filter(Boolean);
}

/** Return all the text of a turn in lower case. It is worked out at the first search, so that the page opens sooner. */
function searchTextOfTurn(number) {
  const turn = report.turns[number];
  const calls = (turn.calls ?? []).map((call) => `${call.name} ${call.arguments}`);
  turn.searchText ??= [turn.text, turn.reasoning ?? "", ...calls].join("\n").toLowerCase();
  return turn.searchText;
}

/** Return a function that tells whether a row has a word, in its location, a turn or a note. */
function searchFor(word) {
  const turnHasWord = report.turns.map((_, number) => searchTextOfTurn(number).includes(word));
  const inTurns = (numbers) => (numbers ?? []).some((number) => turnHasWord[number]);
  const inTexts = (texts) => (texts ?? []).some((text) => String(text).toLowerCase().includes(word));
  const inCell = (cell) => cell !== null && (inTurns(cell.answer) || inTurns(cell.prompt) || inTexts(cell.notes));
  return (row) =>
    [row.prompt, row.reference, row.rejected].some(inTurns) ||
    [[row.location], row.choices, row.tools].some(inTexts) ||
    row.cells.some(inCell);
}

/** Return the rows that have the chosen labels and all the words of the search, whatever their outcome. */
function rowsOfAnyOutcome() {
  const searches = searchWords().map(searchFor);
  return currentDataSet().rows.filter((row) => hasChosenLabels(row) && searches.every((hasWord) => hasWord(row)));
}

/** Return the rows that pass every filter, in the chosen order. */
function filteredRows(candidates = rowsOfAnyOutcome()) {
  const rows = candidates.filter(outcomeFilters()[view.outcome].keeps);
  const afterAllRanks = currentDataSet().total;
  const sortKey = (row) => (view.order === "data" ? row.position : (row.cells[view.model]?.rank ?? afterAllRanks));
  return rows.sort((one, other) => sortKey(one) - sortKey(other));
}
