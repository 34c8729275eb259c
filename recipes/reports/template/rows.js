// Show one page of rows: the prompt, the reference and each model's answer side by side.

const ROWS_PER_PAGE = 50;
const MOST_UNFOLDED_TURNS = 3;

function showRows() {
  const candidates = rowsOfAnyOutcome();
  const rows = filteredRows(candidates);
  for (const [key, filter] of Object.entries(outcomeFilters())) {
    byId(`count-${key}`).textContent = formatCount(candidates.filter(filter.keeps).length);
  }

  const start = view.page * ROWS_PER_PAGE;
  const shown = rows.slice(start, start + ROWS_PER_PAGE);
  byId("row-count").textContent = rows.length
    ? `Rows ${formatCount(start + 1)} to ${formatCount(start + shown.length)} of ${formatCount(rows.length)}`
    : "No row passes these filters.";
  byId("rows").replaceChildren(...shown.map(rowElement));
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = start + ROWS_PER_PAGE >= rows.length;
  byId("save").disabled = rows.length === 0;
  offerToUnfoldLongRows();
}

function rowElement(row) {
  const columns = [promptColumn(row)];
  if (row.reference.length) {
    columns.push(column(referenceTitle(row), "reference", ...turnElements(row.reference)));
  }
  if (row.rejected) {
    columns.push(column("Rejected", "reference", ...turnElements(row.rejected)));
  }
  columns.push(...row.cells.map((_, model) => answerColumn(row, model)));

  const location = element("h4", {}, element("bdi", {}, ...marked(row.location)));
  const sideBySide = element("div", { class: "columns" }, ...columns);
  return element("article", { class: "row" }, location, sideBySide, unfoldButton());
}

function referenceTitle(row) {
  if (row.rejected) {
    return "Chosen";
  }
  return row.isLabelledBad ? "Answer that is labelled bad" : "Reference";
}

function column(title, classes, ...content) {
  const heading = element("h5", {}, element("bdi", {}, title));
  return element("div", { class: `column ${classes}` }, heading, element("div", { class: "content" }, ...content));
}

function promptColumn(row) {
  const content = turnElements(row.prompt);
  if (!content.length) {
    content.push(element("p", { class: "muted" }, "This evaluation didn't store the row's text."));
  }
  if (row.choices) {
    const choices = row.choices.map((choice) => element("li", { dir: "auto" }, ...marked(choice)));
    content.push(element("ol", { class: "choices", "aria-label": "Choices" }, ...choices));
  }
  if (row.tools) {
    content.push(element("p", { class: "muted" }, "Tools: ", ...marked(row.tools.join(", "))));
  }
  return column("Prompt", "prompt", ...content);
}

function answerColumn(row, model) {
  const dataSet = currentDataSet();
  const cell = row.cells[model];
  if (cell === null) {
    return column(dataSet.models[model], "answer", element("p", { class: "muted" }, "Not measured on this row."));
  }

  let outcome = "";
  if (dataSet.hasRightAndWrong && cell.score !== null) {
    outcome = isRight(row, model) ? "right" : "wrong";
  }
  const facts = [];
  if (cell.score !== null && !(outcome && Number.isInteger(cell.score))) {
    facts.push(`${dataSet.metric} ${Number(cell.score.toPrecision(4))}`);
  }
  if (cell.probability !== undefined && cell.probability !== null) {
    facts.push(`probability ${cell.probability.toFixed(3)}`);
  }
  facts.push(...(cell.notes ?? []));

  const badge = outcome ? element("span", { class: `badge ${outcome}` }, outcome) : null;
  const summary = element("p", { class: "facts" }, badge, " ", ...marked(facts.join(" · ")));
  const ownPrompt = cell.prompt ? folded("Its prompt was different", turnElements(cell.prompt)) : null;
  return column(dataSet.models[model], `answer ${outcome}`, summary, ...turnElements(cell.answer), ownPrompt);
}

// Turns.

/** Return the elements for a list of turns. The start of a long chat is folded, since its end matters most. */
function turnElements(numbers) {
  const turns = numbers.map((number) => report.turns[number]);
  const showsRoles = turns.filter((turn) => turn.role !== "system").length > 1;
  const elements = turns.map((turn) => turnElement(turn, showsRoles));
  if (elements.length <= MOST_UNFOLDED_TURNS + 1) {
    return elements;
  }
  const earlier = elements.slice(0, -MOST_UNFOLDED_TURNS);
  return [folded(`${earlier.length} earlier turns`, earlier), ...elements.slice(-MOST_UNFOLDED_TURNS)];
}

function turnElement(turn, showsRole) {
  const parts = [];
  if (turn.reasoning) {
    parts.push(folded("Reasoning", [textElement(turn.reasoning)], "reasoning"));
  }
  parts.push(...textAndImages(turn));
  for (const call of turn.calls ?? []) {
    const name = element("strong", {}, ...marked(call.name));
    parts.push(
      element(
        "div",
        { class: "call" },
        element("span", { class: "role" }, "tool call"),
        name,
        " ",
        ...marked(call.arguments),
      ),
    );
  }
  if (!parts.length) {
    parts.push(element("p", { class: "muted" }, "(empty)"));
  }

  if (turn.role === "system") {
    return folded("System prompt", parts);
  }
  const role = showsRole ? element("span", { class: "role" }, turn.role) : null;
  return element("div", { class: showsRole ? "turn in-chat" : "turn" }, role, ...parts);
}

/** Return a turn's text, with each of its images in the place that the text has for it. */
function textAndImages(turn) {
  const images = (turn.images ?? []).map(imageElement);
  const texts = images.length ? turn.text.split("<image>") : [turn.text];
  const parts = [];
  for (const text of texts) {
    if (text.trim()) {
      parts.push(textElement(images.length ? text.trimEnd() : text));
    }
    if (images.length) {
      parts.push(images.shift());
    }
  }
  return [...parts, ...images];
}

function imageElement(image) {
  if (typeof image === "string") {
    return element("p", { class: "muted" }, image);
  }
  return element("img", { src: report.images[image], alt: "An image of this row" });
}

function textElement(text) {
  return element("div", { class: "text", dir: "auto" }, ...marked(text));
}

/** Return a closed <details>, or an open one if the search has found something in it. */
function folded(title, children, classes = "") {
  const details = element("details", { class: classes }, element("summary", {}, title), ...children);
  details.open = details.querySelector("mark") !== null;
  return details;
}

/** Return a text as a list of texts and <mark> elements, which hold the words of the search. */
function marked(text) {
  const words = searchWords().map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  if (!words.length) {
    return [text];
  }
  // Splitting at a group leaves the matches at the odd indices. A long text stops at a limit, to stay quick.
  const pieces = text.split(new RegExp(`(${words.join("|")})`, "i"));
  const limit = 1000;
  const nodes = pieces.slice(0, limit).map((piece, index) => (index % 2 ? element("mark", {}, piece) : piece));
  return [...nodes, pieces.slice(limit).join("")];
}

// Long rows.

function unfoldButton() {
  const button = element("button", { type: "button", class: "link unfold", hidden: "" }, "Show the whole row");
  button.addEventListener("click", () => {
    const isUnfolded = button.closest(".row").classList.toggle("unfolded");
    button.textContent = isUnfolded ? "Show less" : "Show the whole row";
  });
  return button;
}

/** Show that button in each row whose text is taller than its columns, and hide it in the others. */
function offerToUnfoldLongRows() {
  const isClipped = (content) => content.scrollHeight > content.clientHeight + 1;
  const rows = [...byId("rows").querySelectorAll(".row:not(.unfolded)")];
  // All rows are measured before any is changed, so that the browser lays the page out only once.
  const areLong = rows.map((row) => [...row.querySelectorAll(".content")].some(isClipped));
  rows.forEach((row, index) => (row.querySelector(".unfold").hidden = !areLong[index]));
}
