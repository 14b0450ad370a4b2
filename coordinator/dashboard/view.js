// Builds and updates elements. Text only ever enters the page as text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "title"]);

export const byId = (id) => document.getElementById(id);

// Children and attributes that are null, undefined or false are left out.
export function element(tag, attributes = {}, ...children) {
  const namespace = SVG_TAGS.has(tag) ? "2000/svg" : "1999/xhtml";
  const node = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter(isPresent));
  return node;
}

// Changes only what differs, so that the focus, a selection and a click survive each update.
export function show(id, ...children) {
  patchChildren(byId(id), element("div", {}, ...children));
}

export function table(header, rows) {
  const cells = header.map((name) => element("th", {}, name));
  return element("table", {}, element("thead", {}, element("tr", {}, cells)), element("tbody", {}, rows));
}

export const cell = (...children) => element("td", {}, ...children);
export const figure = (text) => element("td", { class: "figure" }, text);
export const chip = (state) => element("span", { class: `chip ${state}` }, state);

// A canvas with an image as the coordinator sends it. `colour` turns a grey value into RGB.
export function picture(base64, { width, height, channels }, colour = (grey) => [grey, grey, grey]) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const rgb = channels === 1 ? colour(bytes[pixel]) : bytes.subarray(3 * pixel, 3 * pixel + 3);
    image.data.set([...rgb, 255], 4 * pixel);
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

export const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(2)}%`);
export const precise = (value) => (value == null ? "–" : value.toPrecision(4));
export const count = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en"));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.max(units.findLastIndex((_, index) => bytes >= 1024 ** index), 0);
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 2)} ${units[power]}`;
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 100) return `${Math.round(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Its recipe's name, and what sets it apart in its latest sweep.
export const title = (job) => [job.name, ...(job.sweeps.at(-1)?.settings ?? [])].join(" ");

function isPresent(value) {
  return value != null && value !== false;
}

function patchChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  wanted.forEach((child, index) => patch(old, old.childNodes[index], child));
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
}

function patch(parent, old, fresh) {
  if (!old) return parent.append(fresh);
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !(old instanceof Element)) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  patchChildren(old, fresh);
}
