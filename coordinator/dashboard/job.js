// The chosen job: its figures, and its curves beside those of the jobs that it is compared with.

import { json } from "./api.js";
import { drawChart } from "./chart.js";
import { showUsage } from "./usage.js";
import { byId, chip, count, duration, element, percent, plural, precise, show, size, title } from "./view.js";

const EPOCHS_KEPT = 1000;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

// For each job in view: its epochs, and a stamp of its status when they were fetched.
let histories = new Map();
// The points of the chosen job's learning curve, and a stamp likewise.
let curve = { points: [] };

const round = (value) => `${Number(value.toPrecision(4))}`;
const roundPercent = (share) => `${round(100 * share)}%`;
const key = (kind, text) => element("span", { class: `key ${kind}` }, text);
const curveStamp = (job) => `${job.id} ${job.curve_end?.step}`;

// Asks only for the epochs that are new.
export async function fetchEpochs(jobs, options) {
  const update = async (job) => {
    const [known, stamp] = [histories.get(job.id), `${job.state} ${job.epoch} ${job.loss}`];
    if (known?.stamp === stamp) return [job.id, known];
    // A job that is trained afresh, or resumes from a checkpoint, may have lost epochs that we had.
    const kept = known?.epochs.filter((epoch) => epoch.step <= job.step) ?? [];
    const later = await json(`jobs/${job.id}/epochs?after=${kept.at(-1)?.epoch ?? 0}`, options);
    return [job.id, { stamp, epochs: [...kept, ...later].slice(-EPOCHS_KEPT) }];
  };
  histories = new Map(await Promise.all(jobs.map(update)));
}

export async function fetchCurve(job, options) {
  if (!job?.curve_end) curve = { points: [] };
  else if (curve.stamp !== curveStamp(job)) curve = { stamp: curveStamp(job), points: await json(`jobs/${job.id}/curve`, options) };
}

// The first of the jobs is the chosen one.
export function showJob(jobs, events) {
  const [job] = jobs;
  show("headline", headline(job));

  const epochsOf = ({ id }) => histories.get(id)?.epochs ?? [];
  const curves = (value) => jobs.map((other, colour) => ({
    colour,
    points: epochsOf(other).map((epoch) => [epoch.epoch, value(epoch)]).filter(([, y]) => Number.isFinite(y)),
  }));
  const marks = events.filter((event) => event.job === job.id).map(({ step, kind, worker }) => (
    { x: (step / job.steps) * job.epochs, kind, text: `${worker}: ${kind} at step ${count(step)}` }
  ));
  // The axis grows ten epochs at a time, so that the start of a long job is readable.
  const axisEnd = ({ epoch, epochs }) => Math.min(epochs, 10 * Math.ceil(epoch / 10));
  const frame = { marks, last: Math.max(...jobs.map(axisEnd)) };

  // Jobs are compared by validation accuracy wherever they have one, as a sweep is ranked.
  const [test, validation] = [curves((epoch) => epoch.test_accuracy), curves((epoch) => epoch.validation_accuracy)];
  const isValidated = validation.every((line, index) => line.points.length === test[index].points.length);
  const [caption, accuracy] =
    !isValidated || validation.every((line) => line.points.length === 0) ? ["Test accuracy", test]
    : jobs.length > 1 ? ["Validation accuracy", validation]
    : ["Test accuracy, and validation (dashed)", [...test, { ...validation[0], isDashed: true }]];
  show("accuracy-caption", caption);
  drawChart("loss", { ...frame, series: curves((epoch) => epoch.loss), format: round });
  drawChart("accuracy", { ...frame, series: accuracy, format: roundPercent });
  const throughput = curves((epoch) => epoch.samples / epoch.train_seconds);
  drawChart("throughput", { ...frame, series: throughput, format: compact.format, fromZero: true });

  const has = (...kinds) => marks.some(({ kind }) => kinds.includes(kind));
  show("legend",
    jobs.length > 1 && jobs.map((other, colour) => key(`colour-${colour}`, title(other))),
    has("joined", "returned") && key("mark joined", "a worker joined"),
    has("lost", "left") && key("mark lost", "a worker was lost, or left"),
  );
  showCurve(job);
  showUsage(epochsOf(job));
}

// The scores that `--eval-every` asks for.
function showCurve(job) {
  const points = curve.stamp === curveStamp(job) ? curve.points : [];
  byId("learning").hidden = points.length === 0;
  if (points.length === 0) return;
  const sets = [["test", "test"], ["training", "train"], ["validation", "validation"]];
  const series = sets.map(([name, set], colour) => ({
    name,
    colour,
    points: points.map((point) => [point.step, point[`${set}_accuracy`]]).filter(([, y]) => y != null),
  })).filter((line) => line.points.length > 0);
  drawChart("curve", { series, marks: [], unit: "step", last: points.at(-1).step, format: roundPercent });
  show("curve-legend", series.map(({ name, colour }) => key(`colour-${colour}`, name)));
}

// Its data, and how its settings differ from its recipe.
function inputs({ data, changes }) {
  return element("p", { id: "inputs", class: "muted" },
    "On ", element("code", {}, data.name),
    data.samples != null && ` (${plural(data.samples, "sample")}, ${size(data.bytes)})`,
    changes.length > 0 && [", with ", element("code", {}, changes.join(" "))],
  );
}

function headline(job) {
  const tile = (name, value) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const isRunning = job.state === "running";
  return [
    element("div", { class: "title" },
      element("h2", {}, title(job), chip(job.state)),
      element("code", { class: "muted" }, `job ${job.id}`),
    ),
    inputs(job),
    job.reason !== "" && element("p", { class: job.state === "waiting" ? "muted" : "bad" }, job.reason),
    element("progress", { value: job.step, max: job.steps, "aria-label": "Steps done" }),
    element("dl", { class: "tiles" },
      tile("Test accuracy", percent(job.test_accuracy)),
      job.validation_accuracy != null && tile("Validation", percent(job.validation_accuracy)),
      tile("Loss", precise(job.loss)),
      tile("Epoch", `${job.step === 0 ? 0 : job.epoch} of ${job.epochs}`),
      isRunning && [tile("Samples per second", count(job.samples_per_second)), tile("Time left", duration(job.seconds_left))],
      job.fingerprint && tile("Fingerprint", element("code", {}, job.fingerprint)),
    ),
  ];
}
