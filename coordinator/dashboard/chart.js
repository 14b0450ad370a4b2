// A line chart over epochs or steps.

import { byId, element, show } from "./view.js";

const HEIGHT = 190;
const MARGIN = { left: 50, right: 10, top: 10, bottom: 24 };
// A series with more points gets a dot only at its end.
const MOST_DOTS = 30;

// Each series has `points` as [x, y], and a `colour` number. Each mark has `x`, `kind` and `text`.
// The x axis counts `unit`s, up to `last`.
export function drawChart(id, { series, marks, last, format, unit = "epoch", fromZero = false }) {
  const width = byId(id).clientWidth;
  const points = series.flatMap((line) => line.points);
  if (points.length === 0) return show(id, element("p", { class: "blank" }, "No epoch has ended yet"));

  const ys = points.map(([, y]) => y);
  const yTicks = ticks(fromZero ? 0 : Math.min(...ys), Math.max(...ys), 4);
  const first = Math.min(...points.map(([x]) => x)) - 1;
  const toX = scale(first, last, MARGIN.left, width - MARGIN.right);
  const toY = scale(yTicks[0], yTicks.at(-1), HEIGHT - MARGIN.bottom, MARGIN.top);
  const isShown = (x) => x >= first && x <= last;

  const grid = yTicks.map((y) => [
    element("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: toY(y), y2: toY(y) }),
    element("text", { x: MARGIN.left - 7, y: toY(y) + 4, "text-anchor": "end" }, format(y)),
  ]);
  const xLabels = ticks(first, last, 5)
    .filter((x) => Number.isInteger(x) && isShown(x) && toX(x) > MARGIN.left + 12)
    .map((x) => element("text", { x: toX(x), y: HEIGHT - 6, "text-anchor": "middle" }, x));
  const flags = marks.filter(({ x }) => isShown(x)).map(({ x, kind, text }) =>
    element("g", { class: `mark ${kind}` },
      element("title", {}, text),
      element("line", { x1: toX(x), x2: toX(x), y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }),
      element("circle", { cx: toX(x), cy: HEIGHT - MARGIN.bottom, r: 3.5 }),
    ));
  const lines = series.filter((line) => line.points.length > 0).map(({ points, colour, isDashed }) =>
    element("g", { class: `series colour-${colour}${isDashed ? " dashed" : ""}` },
      element("path", { d: `M${points.map(([x, y]) => `${toX(x)} ${toY(y)}`).join("L")}` }),
      points.slice(points.length > MOST_DOTS ? -1 : 0).map(([x, y]) =>
        element("circle", { cx: toX(x), cy: toY(y), r: 2.5 }, element("title", {}, `${unit} ${x}: ${format(y)}`))),
    ));
  const unitLabel = element("text", { x: MARGIN.left - 7, y: HEIGHT - 6, "text-anchor": "end" }, unit);
  const size = { class: "chart", role: "img", "aria-label": `${id} by ${unit}`, width, height: HEIGHT };
  show(id, element("svg", size, grid, unitLabel, xLabels, flags, lines.reverse()));
}

function scale(low, high, from, to) {
  return (value) => Math.round(10 * (from + ((value - low) / (high - low)) * (to - from))) / 10;
}

// Round values that cover `low` to `high` in about `steps` steps of 1, 2 or 5 times a power of ten.
function ticks(low, high, steps) {
  const rough = Math.max(high - low, 1e-3 * Math.abs(high), 1e-9) / steps;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}
