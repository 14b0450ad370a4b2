// The chosen job: its figures, and its curves beside those of the jobs that it is compared with.

import { json } from "./api.js";
import { drawChart } from "./chart.js";
import { showUsage } from "./usage.js";
import { chip, count, duration, element, percent, precise, show, title } from "./view.js";

const EPOCHS_KEPT = 1000;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

// For each job in view: its epochs, and a stamp of its status when they were fetched.
let histories = new Map();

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
  const frame = { marks, epochs: Math.max(...jobs.map(axisEnd)) };
  const round = (value) => `${Number(value.toPrecision(4))}`;

  // Jobs are compared by validation accuracy wherever they have one, as a sweep is ranked.
  const [test, validation] = [curves((epoch) => epoch.test_accuracy), curves((epoch) => epoch.validation_accuracy)];
  const isValidated = validation.every((line, index) => line.points.length === test[index].points.length);
  const [caption, accuracy] =
    !isValidated || validation.every((line) => line.points.length === 0) ? ["Test accuracy", test]
    : jobs.length > 1 ? ["Validation accuracy", validation]
    : ["Test accuracy, and validation (dashed)", [...test, { ...validation[0], isDashed: true }]];
  show("accuracy-caption", caption);
  drawChart("loss", { ...frame, series: curves((epoch) => epoch.loss), format: round });
  drawChart("accuracy", { ...frame, series: accuracy, format: (share) => `${round(100 * share)}%` });
  const throughput = curves((epoch) => epoch.samples / epoch.train_seconds);
  drawChart("throughput", { ...frame, series: throughput, format: compact.format, fromZero: true });

  const key = (kind, text) => element("span", { class: `key ${kind}` }, text);
  const has = (...kinds) => marks.some(({ kind }) => kinds.includes(kind));
  show("legend",
    jobs.length > 1 && jobs.map((other, colour) => key(`colour-${colour}`, title(other))),
    has("joined", "returned") && key("mark joined", "a worker joined"),
    has("lost", "left") && key("mark lost", "a worker was lost, or left"),
  );
  showUsage(epochsOf(job));
}

function headline(job) {
  const tile = (name, value) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const isRunning = job.state === "running";
  return [
    element("div", { class: "title" },
      element("h2", {}, title(job), chip(job.state)),
      element("code", { class: "muted" }, `job ${job.id}`),
    ),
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
