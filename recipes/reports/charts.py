"""Work out the coordinates of the page's line charts, which the template draws as SVG."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from recipes.reports.stored_runs import StoredRun

Point = tuple[float, float]

# The chart's size and the edges of its plot, in the units of the SVG's viewBox.
WIDTH = 400
HEIGHT = 240
LEFT = 52
RIGHT = 378
TOP = 12
BOTTOM = 200

_MOST_POINTS = 300  # A longer curve is averaged over neighbouring steps.
_MOST_POINTS_WITH_DOTS = 20
_RATIO_FOR_LOG_SCALE = 50  # A perplexity may fall from 100,000 to 2, which would hide all that follows its first step.
_TICKS = 4


class Tick(NamedTuple):
    position: float
    label: str


class Axis(NamedTuple):
    """Maps values to positions between `start` and `end`."""

    least: float
    most: float
    start: float
    end: float
    tick_values: list[float]
    is_logarithmic: bool = False
    in_percent: bool = False

    def position(self, value: float) -> float:
        scaled = math.log10 if self.is_logarithmic else float
        share = (scaled(value) - scaled(self.least)) / (scaled(self.most) - scaled(self.least))
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.position(value), self._label(value)) for value in self.tick_values]

    def _label(self, value: float) -> str:
        return f"{100 * value:.4g}%" if self.in_percent else short_number(value)


class Series(NamedTuple):
    name: str
    positions: list[Point]
    has_dots: bool


class Chart(NamedTuple):
    title: str
    x_title: str
    x: Axis
    y: Axis
    series: list[Series]


def training_curves(runs: Sequence[StoredRun]) -> list[Chart]:
    """Return a chart for the training objective and for each main eval metric, with a line for each run that has it."""
    charts = []
    for name in dict.fromkeys(name for run in runs for name in run.headline.get("curves", ())):
        curves = {run.name: _thinned(list(run.curve(name).items())) for run in runs}
        curves = {run_name: points for run_name, points in curves.items() if points}
        if not curves:
            continue

        steps = [step for points in curves.values() for step, _ in points]
        values = [value for points in curves.values() for _, value in points]
        x = _linear_axis(0, max(steps), LEFT, RIGHT, smallest_step=1)
        title = name.replace("eval_", "eval ", 1) if name.startswith("eval_") else f"training {name}"
        is_wide_range = min(values) > 0 and max(values) > _RATIO_FOR_LOG_SCALE * min(values)
        if is_wide_range and max(values) > 1:
            y = _logarithmic_axis(min(values), max(values))
            title += " (log scale)"
        else:
            y = _linear_axis(min(values), max(values), BOTTOM, TOP)
        charts.append(_chart(title, "step", x, y, curves, _MOST_POINTS_WITH_DOTS))
    return charts


def coverage_chart(curves: dict[str, list[Point]]) -> Chart:
    """Return the chart that shows how a higher --min_probability trades labelled rows for accuracy.

    For each classifier, `curves` has a point for each threshold: the share of rows that still get a label, and the
    accuracy on those rows.
    """
    lowest_accuracy = min(accuracy for points in curves.values() for _, accuracy in points)
    x = _linear_axis(0, 1, LEFT, RIGHT)._replace(in_percent=True)
    y = _linear_axis(min(lowest_accuracy, 0.9), 1, BOTTOM, TOP)._replace(in_percent=True)
    return _chart("accuracy on the labelled rows", "rows that get a label (coverage)", x, y, curves, 1)


def short_number(value: float) -> str:
    """Return a number in a few characters, for the end of a scale."""
    if 1000 <= abs(value) < 100_000:
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e+0", "e").replace("e-0", "e-").replace("e+", "e")


def _chart(title: str, x_title: str, x: Axis, y: Axis, curves: dict[str, list[Point]], most_dots: int) -> Chart:
    series = []
    for name, points in curves.items():
        positions = [(x.position(point_x), y.position(point_y)) for point_x, point_y in points]
        series.append(Series(name, positions, has_dots=len(points) <= most_dots))
    return Chart(title, x_title, x, y, series)


def _thinned(points: list[Point]) -> list[Point]:
    size = math.ceil(len(points) / _MOST_POINTS)
    if size <= 1:
        return points
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _linear_axis(least: float, most: float, start: float, end: float, smallest_step: float = 0) -> Axis:
    """Return an axis that covers the values, and starts and ends at round numbers."""
    if math.isclose(least, most, rel_tol=1e-6, abs_tol=1e-12):
        most = least + max(abs(least) / 10, 1e-3, smallest_step)
    rough_step = max((most - least) / _TICKS, smallest_step)
    power_of_ten = 10 ** math.floor(math.log10(rough_step))
    step = next(factor * power_of_ten for factor in (1, 2, 5, 10) if factor * power_of_ten >= 0.8 * rough_step)
    first = math.floor(least / step + 1e-9)
    last = math.ceil(most / step - 1e-9)
    ticks = [index * step for index in range(first, last + 1)]
    return Axis(ticks[0], ticks[-1], start, end, ticks)


def _logarithmic_axis(least: float, most: float) -> Axis:
    first = math.floor(math.log10(least))
    last = min(math.ceil(math.log10(most)), 308)  # A float holds no higher power of ten.
    stride = math.ceil((last - first) / (_TICKS + 2))
    ticks = [10.0**exponent for exponent in range(first, last + 1, stride)]
    return Axis(10.0**first, 10.0**last, BOTTOM, TOP, ticks, is_logarithmic=True)
