// Asks the coordinator once a second, and decides which jobs are in view.

import { isSignedIn, json, signOut, takeKeyFromLink } from "./api.js";
import { best, members, showEvents, showJobs, showStep, showSummary, showWorkers } from "./cluster.js";
import { fetchCurve, fetchEpochs, showJob } from "./job.js";
import { forgetModel, showModel } from "./model.js";
import { byId } from "./view.js";

const INTERVAL_MILLIS = 1000;
const TIMEOUT_MILLIS = 5000;
// The style sheet has this many colours for curves.
const MOST_IN_VIEW = 8;

let status = null;
let signedIn = false;
// Until the user chooses, the page follows the latest submission.
let chosenId = null;
let comparedIds = null;
// One update runs at a time.
let updates = Promise.resolve();

function jobsInView() {
  const { jobs } = status;
  const latest = members(jobs, status.latest);
  const running = (among) => among.find((job) => job.state === "running");
  const chosen = jobs.find((job) => job.id === chosenId) ?? running(latest) ?? running(jobs) ?? best(latest) ?? jobs[0];
  if (!chosen) return [];
  const compared = comparedIds ? jobs.filter((job) => comparedIds.has(job.id)) : members(jobs, chosen.sweeps.at(-1)?.sweep);
  return [...new Set([chosen, ...compared])].slice(0, MOST_IN_VIEW);
}

// The best job of the latest submission that has a model.
function latestBest(jobs) {
  const done = jobs.find((job) => job.state === "done");
  return done && best(members(jobs, done.sweeps.at(-1)?.sweep ?? done.id));
}

async function fetchAll() {
  const options = { signal: AbortSignal.timeout(TIMEOUT_MILLIS) };
  let isReachable = true;
  try {
    status = await json("status", options);
    signedIn = await isSignedIn(options);
    await fetchEpochs(jobsInView(), options);
    await fetchCurve(jobsInView()[0], options);
  } catch (error) {
    if ([401, 403].includes(error.status)) [status, signedIn] = [null, false];
    // A job may have been removed between two calls.
    else isReachable = error.status === 404;
  }
  byId("offline").hidden = isReachable;
  document.body.classList.toggle("stale", !isReachable);
}

function render() {
  const inView = status ? jobsInView() : [];
  const [chosen] = inView;
  const jobWithModel = chosen?.state === "done" ? chosen : best(inView) ?? latestBest(status?.jobs ?? []);
  const isVisible = {
    cluster: status,
    empty: status && !chosen,
    job: chosen,
    queue: chosen,
    model: signedIn && jobWithModel,
    "no-model": signedIn && chosen && !jobWithModel,
    "sign-in": !signedIn && (status || byId("offline").hidden),
    "sign-out": signedIn,
  };
  for (const [id, visible] of Object.entries(isVisible)) byId(id).hidden = !visible;
  if (isVisible.model) showModel(jobWithModel);
  else forgetModel();
  if (!status) return;
  showSummary(status);
  showWorkers(status);
  showStep(chosen);
  showEvents(status);
  showJobs(status, inView);
  if (chosen) showJob(inView, status.events);
}

function update() {
  updates = updates.then(fetchAll).then(render).catch(reportError);
  return updates;
}

byId("jobs").onclick = ({ target: { dataset } }) => {
  if (dataset.choose) chosenId = dataset.choose;
  if (dataset.compare) {
    const [chosen, ...others] = jobsInView().map((job) => job.id);
    const ids = new Set([chosen, ...others]);
    if (!ids.delete(dataset.compare)) ids.add(dataset.compare);
    [chosenId = chosen] = ids;
    comparedIds = ids;
  }
  update();
};
byId("sign-out").onclick = () => {
  signOut();
  update();
};
addEventListener("resize", render);
addEventListener("hashchange", () => {
  takeKeyFromLink();
  update();
});

takeKeyFromLink();
await update();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MILLIS));
  if (!document.hidden) await update();
}
