// The confusion matrix, and the list of the commonest confusions. Choosing an entry of either filters the rows.

const MOST_LABELS_AT_FIRST = 16;
const MOST_LABELS = 120; // A matrix with more can't be read. The filters by label still have them all.
const CONFUSIONS_LISTED = 10;
const SHADES = 4; // as many as report.css has

/** Return the chosen model's [right label, given label, rows] for each pair of labels that occurs. */
function currentConfusions() {
  return currentDataSet().confusions[view.model][view.field] ?? [];
}

function mistakesByCount() {
  const mistakes = currentConfusions().filter(([right, given]) => right !== given);
  return mistakes.sort((one, other) => other[2] - one[2] || one[0].localeCompare(other[0]));
}

/** Return every label that is right or given in any row, in alphabetical order. */
function allLabels() {
  const labels = new Set(currentConfusions().flatMap(([right, given]) => [right, given]));
  labels.delete(report.names.noLabel);
  return [...labels].sort((one, other) => one.localeCompare(other, "en", { numeric: true }));
}

/** Return the `count` most confused labels, with those that are confused with each other next to each other. */
function labelsByConfusion(count) {
  let groups = [];
  for (const [right, given] of mistakesByCount()) {
    const pair = [right, given].filter((label) => label !== report.names.noLabel);
    const placed = groups.flat();
    const newLabels = pair.filter((label) => !placed.includes(label));
    if (placed.length + newLabels.length > count) {
      continue;
    }
    const related = groups.filter((group) => pair.some((label) => group.includes(label)));
    const joined = [...related.flat(), ...newLabels];
    const place = related.length ? groups.indexOf(related[0]) : groups.length;
    groups = groups.filter((group) => !related.includes(group));
    groups.splice(place, 0, joined);
  }
  return [...new Set([...groups.flat(), ...allLabels()])].slice(0, count);
}

function showConfusions() {
  const items = mistakesByCount()
    .slice(0, CONFUSIONS_LISTED)
    .map(([right, given, count]) => {
      const names = element(
        "span",
        {},
        element("bdi", {}, right),
        element("span", { class: "muted" }, " as "),
        element("bdi", {}, given),
      );
      const button = element("button", { type: "button" }, names, element("strong", {}, formatCount(count)));
      button.addEventListener("click", () => showRowsWithLabels(right, given));
      return element("li", {}, button);
    });
  byId("confusions").replaceChildren(
    ...(items.length ? items : [element("li", { class: "muted" }, "No row is wrong.")]),
  );
}

function showMatrix() {
  const labelCount = allLabels().length;
  const hasManyLabels = labelCount > MOST_LABELS_AT_FIRST;
  const labels = hasManyLabels
    ? labelsByConfusion(view.showsAllLabels ? MOST_LABELS : MOST_LABELS_AT_FIRST)
    : allLabels();

  const part =
    labels.length < labelCount
      ? `These are the ${labels.length} most confused of ${formatCount(labelCount)} labels. `
      : "";
  byId("matrix-help").textContent =
    `${part}Each row is a right label, and each column a given one. Choose a cell to see its rows.`;
  const more = labelCount > MOST_LABELS ? `Show ${MOST_LABELS} labels` : `Show all ${labelCount} labels`;
  byId("matrix-size").textContent = view.showsAllLabels ? "Show fewer labels" : more;
  byId("matrix-size").hidden = !hasManyLabels;
  byId("matrix-cell").textContent = "";

  const table = matrixTable(labels, labels.length < labelCount);
  table.classList.toggle("dense", labels.length > MOST_LABELS_AT_FIRST);
  table.querySelector("button")?.setAttribute("tabindex", "0");
  byId("matrix").replaceChildren(table);
}

/** Return the table for these labels. If they are not all, a column counts the rows that were given any other. */
function matrixTable(labels, hasOtherLabels) {
  const countsByRightLabel = new Map(labels.map((label) => [label, new Map()]));
  for (const [right, given, count] of currentConfusions()) {
    countsByRightLabel.get(right)?.set(given, count);
  }
  const hasAnswersWithoutLabel = currentConfusions().some(([, given]) => given === report.names.noLabel);
  const columns = hasAnswersWithoutLabel ? [...labels, report.names.noLabel] : labels;
  const largestMistake = mistakesByCount()[0]?.[2] ?? 1;

  const titles = hasOtherLabels ? [...columns, "(other labels)"] : columns;
  const headers = titles.map((title) => element("th", { scope: "col", title }, element("span", {}, title)));
  const corner = element("td", { class: "corner" }, "right label ↓", element("br"), "given label →");
  const head = element(
    "thead",
    {},
    element("tr", {}, corner, element("th", { scope: "col", class: "recall" }, "recall"), ...headers),
  );

  const rows = labels.map((right) => {
    const counts = countsByRightLabel.get(right);
    const total = sum([...counts.values()]);
    const cells = columns.map((given) => matrixCell(right, given, counts.get(given) ?? 0, total, largestMistake));
    if (hasOtherLabels) {
      const rest = total - sum(columns.map((given) => counts.get(given) ?? 0));
      cells.push(element("td", { class: "rest" }, rest ? formatCount(rest) : ""));
    }
    const recall = total ? `${Math.round((100 * (counts.get(right) ?? 0)) / total)}%` : "";
    const header = element("th", { scope: "row", title: right }, element("bdi", {}, right));
    return element("tr", {}, header, element("td", { class: "recall" }, recall), ...cells);
  });
  return element("table", { "aria-label": "Confusion matrix" }, head, element("tbody", {}, ...rows));
}

function matrixCell(right, given, count, rowTotal, largestMistake) {
  if (!count) {
    return element("td");
  }
  const isHit = right === given;
  const shade = Math.ceil(SHADES * (isHit ? count / rowTotal : count / largestMistake));
  const description = `${right} as ${given}: ${formatCount(count)} of ${countOf(rowTotal, "row")}`;
  const attributes = {
    type: "button",
    tabindex: "-1", // The matrix is one stop for the Tab key. The arrow keys move within it.
    class: `${isHit ? "hit" : "miss"} shade-${shade}`,
    title: description,
    "aria-label": description,
  };
  const button = element("button", attributes, formatCount(count));
  button.addEventListener("click", () => showRowsWithLabels(right, given));
  for (const event of ["focus", "pointerenter"]) {
    button.addEventListener(event, () => (byId("matrix-cell").textContent = description));
  }
  return element("td", {}, button);
}

/** Move the focus with an arrow key: left and right through all filled cells, up and down to the nearest in a row. */
function moveInMatrix(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
  const buttons = [...byId("matrix").querySelectorAll("button")];
  const current = event.target;
  if (!step || !buttons.includes(current)) {
    return;
  }
  event.preventDefault();

  let next = buttons[buttons.indexOf(current) + step];
  if (event.key === "ArrowUp" || event.key === "ArrowDown") {
    const rowIndex = (button) => button.closest("tr").rowIndex;
    const rowsAway = (button) => step * (rowIndex(button) - rowIndex(current));
    const columnsAway = (button) => Math.abs(button.parentNode.cellIndex - current.parentNode.cellIndex);
    const ahead = buttons.filter((button) => rowsAway(button) > 0);
    [next] = ahead.sort((one, other) => rowsAway(one) - rowsAway(other) || columnsAway(one) - columnsAway(other));
  }
  if (next) {
    current.tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  }
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
