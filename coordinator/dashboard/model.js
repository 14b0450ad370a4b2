// A finished job's model: its confusion matrix, its mistakes, its weights and its files.

import { call, json } from "./api.js";
import { setPadJob } from "./pad.js";
import { byId, count, element, picture, show, title } from "./view.js";

const MISTAKES_SHOWN = 48;
// The colours of the most negative weight, of zero, and of the most positive.
const WEIGHT_COLOURS = [[36, 92, 214], [246, 246, 244], [214, 84, 20]];

let shownId = null;
let evaluation = null;

export async function showModel(job) {
  if (job.id === shownId) return;
  shownId = job.id;
  show("model-name", `${title(job)} · job ${job.id}`);
  ["confusion", "mistakes", "mistakes-count", "weights", "weights-count"].forEach((id) => show(id));
  showError("");
  setPadJob(job.id);
  const fetchAndShow = async (part, display) => {
    const answer = await json(`jobs/${job.id}/${part}`);
    if (job.id === shownId) display(answer);
  };
  await Promise.all([fetchAndShow("weights", showWeights), fetchAndShow("evaluation", showEvaluation)]).catch((error) => {
    if (job.id !== shownId) return;
    showError(error.message);
    // Unless the coordinator has refused, the next update tries again.
    if (!error.status) shownId = null;
  });
}

export function forgetModel() {
  shownId = null;
}

function showError(reason) {
  show("model-error", reason);
  byId("model-error").hidden = reason === "";
}

function showEvaluation(answer) {
  evaluation = answer;
  showMistakes(null);
  const { classes, confusion } = answer;
  if (!confusion) return show("confusion", element("p", { class: "muted" }, "There are too many classes for a matrix; `lockstep eval` prints it."));
  const worst = Math.max(1, ...confusion.flatMap((row, label) => row.filter((_, predicted) => predicted !== label)));
  const cell = (number, label, predicted) => {
    if (label === predicted) return element("td", { class: "right" }, number);
    const choice = { "data-label": label, "data-predicted": predicted, title: "Show these images" };
    const content = number > 0 ? element("button", choice, number) : "·";
    return element("td", { class: `heat-${Math.ceil((4 * number) / worst)}` }, content);
  };
  const heading = (name) => element("th", {}, name);
  const rows = confusion.map((row, label) =>
    element("tr", {}, heading(classes[label]), row.map((number, predicted) => cell(number, label, predicted))));
  show("confusion", element("table", { class: "matrix" }, element("tr", {}, ["", ...classes].map(heading)), rows));
}

// Shows all the mistakes, or those of one cell of the matrix.
function showMistakes(cell) {
  const { classes, shape, mistakes, confusion, correct, total } = evaluation;
  const isMeant = ({ label, predicted }) => !cell || (label === cell.label && predicted === cell.predicted);
  const shown = mistakes.filter(isMeant).slice(0, MISTAKES_SHOWN);
  const figure = ({ image, index, label, predicted }) =>
    element("figure", { title: `Test image ${index} is ${classes[label]}, and was taken for ${classes[predicted]}` },
      picture(image, shape),
      element("figcaption", {}, `${classes[label]} → `, element("span", { class: "bad" }, classes[predicted])),
    );
  byId("mistakes").replaceChildren(...shown.map(figure));
  const all = cell ? confusion[cell.label][cell.predicted] : total - correct;
  show("mistakes-count", `${shown.length} of ${count(all)} `, cell && element("button", { class: "link" }, "show all"));
}

function showWeights({ images, shape, units }) {
  const [negative, zero, positive] = WEIGHT_COLOURS;
  const colour = (value) => {
    const [end, strength] = [value < 128 ? negative : positive, Math.abs(value - 128) / 127];
    return zero.map((channel, index) => channel + strength * (end[index] - channel));
  };
  byId("weights").replaceChildren(...images.map((image) => picture(image, shape, colour)));
  const meaning = shape.channels === 1 ? "; orange is positive, blue negative" : "";
  show("weights-count", `${images.length} of ${count(units)} units${meaning}`);
}

async function download(name) {
  const address = URL.createObjectURL(await (await call(`jobs/${shownId}/files/${name}`)).blob());
  element("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}

byId("confusion").onclick = ({ target: { dataset } }) => {
  if (dataset.label) showMistakes({ label: Number(dataset.label), predicted: Number(dataset.predicted) });
};
byId("mistakes-count").onclick = () => showMistakes(null);
byId("downloads").onclick = ({ target: { dataset } }) => {
  if (dataset.file) download(dataset.file).catch((error) => showError(error.message));
};
