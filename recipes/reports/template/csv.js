// Save the filtered rows as a CSV file that is safe to open in a spreadsheet.
// The escaping is that of recipes/storage/escaping.py, so the data readers undo it. A test compares the two.

const FORMULA_START = /^[=+\-@\uff1d\uff0b\uff0d\uff20]/;
const PLAIN_INTEGER = /^(0|-?[1-9][0-9]{0,10})$/;
const NOT_WORD = "[^\\p{L}\\p{N}_]";
const MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}";
const MAY_BE_CONVERTED = new RegExp(
  `^(true|false|${NOT_WORD}*\\p{Nd}(\\p{Nd}|${NOT_WORD})*|(${MONTH})?${NOT_WORD}*\\p{Nd}[^\\n]{0,24})$`,
  "iu",
);
const NEEDS_CODE = /[\r\0\ufeff]|_(?=x(?:000D|0000|FEFF|005F))/g;
const SPACE = /[\p{White_Space}\x1c-\x1f]/u; // what Python's `strip` removes

/** Return the text as a cell that a spreadsheet neither runs as a formula nor turns into a number or a date. */
function escapeCell(text) {
  if (PLAIN_INTEGER.test(text)) {
    return text;
  }
  const code = (character) => `_x${character.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}_`;
  const cell = text.replace(NEEDS_CODE, code);
  const stripped = withoutOuterSpace(text);
  const isAtRisk = FORMULA_START.test(stripped) || MAY_BE_CONVERTED.test(stripped);
  const looksEscaped = text.startsWith("'") || text === report.names.escapedColumn;
  return isAtRisk || looksEscaped ? `'${cell}` : cell;
}

function withoutOuterSpace(text) {
  let start = 0;
  let end = text.length;
  while (start < end && SPACE.test(text[start])) {
    start += 1;
  }
  while (end > start && SPACE.test(text[end - 1])) {
    end -= 1;
  }
  return text.slice(start, end);
}

/** Return the content of a CSV file. Each cell is a text, a number, or null for an empty one. */
function csvText(table) {
  const escaped = table.map((line) => line.map((cell) => (typeof cell === "string" ? escapeCell(cell) : cell)));
  const hasEscapes = escaped.some((line, index) => line.some((cell, column) => cell !== table[index][column]));
  if (hasEscapes) {
    // An extra, empty column tells the data readers to undo the escaping.
    escaped.forEach((line, index) => line.push(index === 0 ? report.names.escapedColumn : null));
  }
  const quoted = (cell) => `"${String(cell ?? "").replaceAll('"', '""')}"`;
  const byteOrderMark = "\ufeff"; // Excel needs it to recognise UTF-8.
  return byteOrderMark + escaped.map((line) => `${line.map(quoted).join(",")}\r\n`).join("");
}

/** Return turns as the text of one cell. A lone turn is its own text, and a chat has a paragraph for each turn. */
function turnsAsText(turns) {
  const textOf = (turn) => {
    const reasoning = turn.reasoning ? [`<think>\n${turn.reasoning}\n</think>\n`] : [];
    const calls = (turn.calls ?? []).map((call) => `${call.name}(${call.arguments})`);
    return [...reasoning, turn.text, ...calls].filter(Boolean).join("\n");
  };
  return turns.length === 1 ? textOf(turns[0]) : turns.map((turn) => `${turn.role}: ${textOf(turn)}`).join("\n\n");
}

/** Return a header and a line for each row. A column that is empty in all of them is left out. */
function csvTable(rows) {
  const dataSet = currentDataSet();
  const turnsOf = (numbers) => (numbers ?? []).map((number) => report.turns[number]);
  const isSystem = (turn) => turn.role === "system";
  const columns = [
    ["row", (row) => row.location],
    ["system", (row) => turnsAsText(turnsOf(row.prompt).filter(isSystem))],
    ["prompt", (row) => turnsAsText(turnsOf(row.prompt).filter((turn) => !isSystem(turn)))],
    ["choices", (row) => (row.choices ? JSON.stringify(row.choices) : null)],
    [rows.some((row) => row.rejected) ? "chosen" : "reference", (row) => turnsAsText(turnsOf(row.reference))],
    ["rejected", (row) => turnsAsText(turnsOf(row.rejected))],
  ];
  dataSet.models.forEach((name, model) => {
    columns.push([`answer of ${name}`, (row) => turnsAsText(turnsOf(row.cells[model]?.answer))]);
    columns.push([`${dataSet.metric} of ${name}`, (row) => scoreOf(row, model)]);
    columns.push([`probability of ${name}`, (row) => row.cells[model]?.probability ?? null]);
    columns.push([`notes on ${name}`, (row) => row.cells[model]?.notes?.join("; ") ?? null]);
  });

  const filled = columns.filter(([, cellOf]) => rows.some((row) => ![null, ""].includes(cellOf(row))));
  return [filled.map(([title]) => title), ...rows.map((row) => filled.map(([, cellOf]) => cellOf(row)))];
}

function saveCsv() {
  const file = new Blob([csvText(csvTable(filteredRows()))], { type: "text/csv" });
  const link = element("a", { href: URL.createObjectURL(file), download: `${view.outcome}-rows.csv` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
