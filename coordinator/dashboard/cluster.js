// The tables: workers and their shards, a step's time, joins and losses, and all the jobs.

import { TIME_PARTS, timeBar, timeLegend } from "./usage.js";
import { cell, chip, count, duration, element, figure, percent, plural, precise, show, sum, table, title } from "./view.js";

const EVENTS_SHOWN = 20;

const emptyNote = (text) => element("p", { class: "muted" }, text);

export function showSummary({ jobs, workers }) {
  const running = jobs.filter((job) => job.state === "running").length;
  const connected = workers.filter((worker) => worker.state !== "lost").length;
  show("summary", `${plural(connected, "worker")} · ${plural(running, "job")} running`);
}

export function showWorkers({ workers, warnings }) {
  show("warnings", warnings.map((text) => element("p", {}, text)));
  // Every shard of a running job has an owner, so its workers' shards add up to the job's.
  const shardsOf = new Map();
  for (const { job, shards } of workers) shardsOf.set(job, (shardsOf.get(job) ?? 0) + shards.length);
  const row = ({ name, state, job, shards, reason, samples_per_second, threads, transport, is_adder }) =>
    element("tr", { "data-state": state },
      element("td", { title: `${plural(threads, "thread")}, over ${transport}` }, name),
      cell(chip(state), is_adder && element("small", { title: "It adds a part of the other workers' sums" }, " adder")),
      cell(shards.length > 0 ? shardBar(shards, shardsOf.get(job)) : element("span", { class: "muted" }, reason)),
      cell(element("code", {}, job.slice(0, 6))),
      figure(count(samples_per_second)),
    );
  const header = ["Name", "State", "Shards", "Job", "Samples/s"];
  show("workers", workers.length > 0 ? table(header, workers.map(row)) : emptyNote("No worker has joined."));
}

export function showStep(job) {
  if (!job?.step_seconds) return show("step");
  const seconds = TIME_PARTS.map((part) => job.step_seconds[part]);
  const millis = (value) => `${(1000 * value).toFixed(2)} ms`;
  show("step",
    element("h3", {}, "Where a step's time goes ", element("small", {}, `${millis(sum(seconds))} in all`)),
    timeBar(seconds),
    timeLegend(seconds, millis),
  );
}

export function showEvents({ events }) {
  const item = ({ worker, kind, reason, seconds_ago }) =>
    element("li", { class: `key mark ${kind}` },
      element("span", {}, `${worker} ${kind === "lost" ? "is lost" : kind}`, element("small", {}, reason)),
      element("small", {}, `${duration(seconds_ago)} ago`),
    );
  const items = events.slice(-EVENTS_SHOWN).reverse().map(item);
  show("events", items.length > 0 ? element("ul", {}, items) : emptyNote("None since the coordinator started."));
}

// `inView` are the jobs whose curves are drawn, the chosen one first.
export function showJobs({ jobs }, inView) {
  const sweeps = new Set(jobs.flatMap((job) => job.sweeps.slice(-1).map((point) => point.sweep)));
  const winners = new Set([...sweeps].map((sweep) => best(members(jobs, sweep))));
  const row = (job) => {
    const colour = inView.indexOf(job);
    const tick = { class: `tick colour-${colour}`, "data-compare": job.id, "aria-pressed": `${colour >= 0}`, "aria-label": "Compare" };
    return element("tr", { class: colour === 0 && "chosen", "data-state": job.state },
      cell(element("button", tick)),
      cell(element("button", { class: "link", "data-choose": job.id }, title(job)), winners.has(job) && chip("best")),
      element("td", { title: job.reason }, chip(job.state)),
      figure(percent(job.validation_accuracy)),
      figure(percent(job.test_accuracy)),
      figure(precise(job.loss)),
      cell(element("progress", { value: job.step, max: job.steps, "aria-label": "Steps done" })),
      cell(job.data.name),
      cell(element("code", {}, job.id)),
      cell(element("code", {}, job.fingerprint)),
    );
  };
  const header = ["", "Recipe", "State", "Validation", "Test", "Loss", "Progress", "Data", "Id", "Fingerprint"];
  show("jobs", table(header, jobs.map(row)));
}

// The jobs of a sweep in the order of its grid, or the job of this id.
export function members(jobs, id) {
  const place = (job) => job.sweeps.find((point) => point.sweep === id)?.place;
  return jobs.filter((job) => job.id === id || place(job) >= 0).sort((a, b) => place(a) - place(b));
}

// The best of the jobs that are done, by validation accuracy and never by the test set.
export function best(jobs) {
  const done = jobs.filter((job) => job.state === "done");
  return done.sort((a, b) => b.validation_accuracy - a.validation_accuracy)[0];
}

// All of a job's shards, with this worker's filled in.
function shardBar(shards, total) {
  const gap = total <= 32 ? 0.12 : 0;
  const box = (shard) => element("rect", { class: shards.includes(shard) && "own", x: shard, width: 1 - gap, height: 1 });
  const boxes = total <= 32 ? [...Array(total).keys()] : shards;
  const frame = { class: "strip", viewBox: `0 0 ${total} 1`, preserveAspectRatio: "none", role: "img" };
  return element("svg", frame, element("title", {}, `${shards.length} of ${plural(total, "shard")}`), boxes.map(box));
}
