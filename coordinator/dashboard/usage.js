// What a job takes of the cluster: where its time goes, and each epoch's workers and bytes.

import { cell, count, element, figure, show, size, sum, table } from "./view.js";

export const TIME_PARTS = ["compute", "transfer", "update", "waiting"];

const inSeconds = (value) => `${value.toFixed(2)} s`;

// `seconds` are those of the TIME_PARTS. The bar is full if they add up to `full`.
export function timeBar(seconds, full = sum(seconds)) {
  const share = (value) => `${full > 0 ? (100 * value) / full : 0}%`;
  return element("svg", { class: "bar", width: "100%", height: 14 }, seconds.map((value, part) =>
    element("rect", { class: `colour-${part}`, x: share(sum(seconds.slice(0, part))), width: share(value), height: 14 })));
}

export function timeLegend(seconds, format) {
  return element("div", { class: "legend" }, seconds.map((value, part) =>
    element("span", { class: `key colour-${part}` }, `${TIME_PARTS[part]} ${format(value)}`)));
}

// A row for each epoch, the latest first. One that release 0.2 trained has only its time.
export function showUsage(epochs) {
  if (epochs.length === 0) return show("usage");
  const hasUsage = (epoch) => epoch.workers != null;
  const longest = Math.max(...epochs.map((epoch) => epoch.train_seconds));
  const row = (epoch) => {
    const seconds = TIME_PARTS.map((part) => epoch[`${part}_seconds`]);
    const figures = (values, format) => values.map((value) => figure(value == null ? "–" : format(value)));
    return element("tr", {},
      figures([epoch.epoch, epoch.workers], count),
      figure(inSeconds(epoch.train_seconds)),
      cell(hasUsage(epoch) && timeBar(seconds, longest)),
      figures(seconds, inSeconds),
      figures([epoch.bytes_sent, epoch.bytes_received], size),
    );
  };
  const header = ["Epoch", "Workers", "Time", "", "Compute", "Transfer", "Update", "Waiting", "Sent", "Received"];
  const measured = epochs.filter(hasUsage);
  const totals = TIME_PARTS.map((part) => sum(measured.map((epoch) => epoch[`${part}_seconds`])));
  show("usage",
    element("h3", {}, "Where each epoch's time went"),
    element("div", { class: "scroll" }, table(header, epochs.map(row).reverse())),
    measured.length > 0 && timeLegend(totals, inSeconds),
  );
}
