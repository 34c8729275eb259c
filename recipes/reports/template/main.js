// Connect the controls to the view, and show the first data set.

function chooseDataSet(index) {
  const modelSoFar = view.model === null ? null : currentDataSet().models[view.model];
  view.dataSetIndex = index;
  const dataSet = currentDataSet();
  view.model = dataSet.models.indexOf(dataSet.models.includes(modelSoFar) ? modelSoFar : dataSet.modelToShow);
  view.baseline = 0;

  const isPartial = dataSet.rows.length < dataSet.total;
  byId("row-browser").hidden = dataSet.rows.length === 0;
  byId("row-limit").hidden = !isPartial;
  byId("row-limit").textContent =
    `This page holds ${formatCount(dataSet.rows.length)} of the ${formatCount(dataSet.total)} rows: those on which ` +
    "each model did worst. The search, the filters and the CSV cover only these, and everything above covers all rows. " +
    `For a page with every row, run "recipes report" with --max_rows ${dataSet.total}.`;
  clearFilters();
  showModel();
}

function clearFilters() {
  Object.assign(view, { outcome: "all", rightLabel: null, givenLabel: null, search: "", page: 0 });
  byId("search").value = "";
}

/** Show all that depends on the chosen model, baseline and field. */
function showModel() {
  const dataSet = currentDataSet();
  const models = [...dataSet.models.entries()];
  fillSelect(byId("model"), models, view.model);
  fillSelect(byId("baseline"), models, view.baseline);

  const fields = Object.keys(dataSet.confusions[view.model]);
  if (!fields.includes(view.field)) {
    Object.assign(view, { field: fields[0] ?? null, rightLabel: null, givenLabel: null });
  }
  fillSelect(
    byId("field"),
    fields.map((field) => [field, field]),
    view.field,
  );
  byId("classifier").hidden = view.field === null;
  if (view.field !== null) {
    showConfusions();
    showMatrix();
    showCoverage();
  }
  showFilters();
}

/** Bring the filters' controls up to date with the view, and show the first page of the rows that they leave. */
function showFilters() {
  const filters = outcomeFilters();
  if (!(view.outcome in filters)) {
    view.outcome = "all";
  }
  const buttons = Object.entries(filters).map(([key, filter]) => {
    const radio = element("input", { type: "radio", name: "outcome", value: key });
    radio.checked = key === view.outcome;
    return element("label", { title: filter.help }, radio, `${filter.title} `, element("span", { id: `count-${key}` }));
  });
  byId("outcomes").replaceChildren(...buttons);

  fillLabelSelect(byId("right-label"), view.rightLabel, allLabels());
  fillLabelSelect(
    byId("given-label"),
    view.givenLabel,
    view.field === null ? [] : [...allLabels(), report.names.noLabel],
  );
  changeView({});
}

/** An option's value is its label as JSON, so that null can stand for "any" whatever the labels are. */
function fillLabelSelect(select, chosen, labels) {
  const offered = new Set([null, ...labels, chosen]);
  fillSelect(
    select,
    [...offered].map((label) => [JSON.stringify(label), label ?? "Any"]),
    JSON.stringify(chosen),
  );
}

function changeView(changes) {
  Object.assign(view, { page: 0 }, changes);
  showRows();
}

function showRowsWithLabels(rightLabel, givenLabel) {
  clearFilters();
  Object.assign(view, { rightLabel, givenLabel });
  showFilters();
  goToRows();
}

function goToRows() {
  byId("rows-heading").focus({ preventScroll: true });
  byId("rows-heading").scrollIntoView();
}

function turnPage(step) {
  changeView({ page: view.page + step });
  goToRows();
}

/** Return a data set's name. If another has that name too, its metric and its models tell them apart. */
function titleOf(dataSet) {
  const isAmbiguous = report.dataSets.some((other) => other !== dataSet && other.name === dataSet.name);
  return isAmbiguous ? `${dataSet.name}: ${dataSet.metric} of ${dataSet.models.join(", ")}` : dataSet.name;
}

function start() {
  const on = (id, event, listener) => byId(id).addEventListener(event, listener);
  on("data-set", "change", (event) => chooseDataSet(Number(event.target.value)));
  for (const name of ["model", "baseline"]) {
    on(name, "change", (event) => {
      view[name] = Number(event.target.value);
      showModel();
    });
  }
  on("field", "change", (event) => {
    Object.assign(view, { field: event.target.value, rightLabel: null, givenLabel: null });
    showModel();
  });

  on("matrix", "keydown", moveInMatrix);
  on("matrix-size", "click", () => {
    view.showsAllLabels = !view.showsAllLabels;
    showMatrix();
  });
  on("threshold", "input", showThreshold);

  on("search", "input", (event) => changeView({ search: event.target.value }));
  on("outcomes", "change", (event) => changeView({ outcome: event.target.value }));
  on("right-label", "change", (event) => changeView({ rightLabel: JSON.parse(event.target.value) }));
  on("given-label", "change", (event) => changeView({ givenLabel: JSON.parse(event.target.value) }));
  on("order", "change", (event) => changeView({ order: event.target.value }));
  on("clear", "click", () => {
    clearFilters();
    showFilters();
  });
  on("save", "click", saveCsv);
  on("previous", "click", () => turnPage(-1));
  on("next", "click", () => turnPage(1));

  // A row may become too tall when an image has been decoded, or when a folded part is opened. Neither event bubbles.
  for (const event of ["load", "toggle"]) {
    byId("rows").addEventListener(event, offerToUnfoldLongRows, { capture: true });
  }
  window.addEventListener("resize", offerToUnfoldLongRows);
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== byId("search") && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      byId("search").focus();
    }
  });

  byId("explorer").hidden = false;
  byId("order").value = view.order; // A browser may restore an earlier choice when the page is reloaded.
  fillSelect(
    byId("data-set"),
    report.dataSets.map((dataSet, index) => [index, titleOf(dataSet)]),
    0,
  );
  chooseDataSet(0);
}

start();
