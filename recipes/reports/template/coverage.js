// Accuracy against coverage: the slider that tries each threshold for --min_probability.

const FIRST_COVERAGE = 0.9; // The slider starts at the highest threshold that still labels this share of the rows.

function currentThresholds() {
  return currentDataSet().thresholds[view.model];
}

function showCoverage() {
  const thresholds = currentThresholds();
  byId("coverage").hidden = thresholds.length === 0;
  if (!thresholds.length) {
    return;
  }
  for (const chart of byId("coverage").querySelectorAll("[data-set]")) {
    chart.hidden = Number(chart.dataset.set) !== view.dataSetIndex;
  }
  const slider = byId("threshold");
  slider.max = thresholds.length - 1;
  slider.value = thresholds.findLastIndex((threshold) => threshold.labelled >= FIRST_COVERAGE * thresholds[0].labelled);
  showThreshold();
}

function showThreshold() {
  const thresholds = currentThresholds();
  const threshold = thresholds[byId("threshold").value];
  const rowCount = thresholds[0].labelled;

  const marker = byId("coverage").querySelector(`[data-set="${view.dataSetIndex}"] .marker`);
  marker.setAttribute("cx", threshold.x);
  marker.setAttribute("cy", threshold.y);
  byId("threshold").setAttribute("aria-valuetext", threshold.min_probability);
  byId("threshold-outcome").replaceChildren(
    element("code", {}, `--min_probability ${threshold.min_probability}`),
    ` labels ${formatCount(threshold.labelled)} of ${countOf(rowCount, "row")} (${formatPercent(threshold.labelled, rowCount)}), and `,
    element("strong", {}, formatPercent(threshold.right, threshold.labelled)),
    " of those labels are right.",
  );
}
