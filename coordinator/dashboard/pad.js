// The pad: sends a drawing or a picture to the model, and shows its prediction.

import { json } from "./api.js";
import { byId, element, picture } from "./view.js";

const CLASSES_SHOWN = 10;
// A tenth of a digit's height, as in MNIST.
const PEN_WIDTH = 20;

const canvas = byId("pad");
const pen = canvas.getContext("2d");
let job = null;
// The drawing or the file that is on the pad.
let content = null;
// Requests are numbered, so that the answer to an older one can be ignored.
let requests = 0;
let lastPoint = null;

// What is on the pad goes to the new model too.
export function setPadJob(id) {
  job = id;
  predict();
}

async function predict() {
  const request = ++requests;
  const answer = !content
    ? [element("p", { class: "muted" }, "The probabilities appear here.")]
    : await json(`predict?job=${job}`, { method: "POST", body: content }).then(describe, (error) => [
        element("p", { class: "bad" }, error.message),
      ]);
  if (request === requests) byId("prediction").replaceChildren(...answer);
}

function describe({ label, classes, probabilities, image, shape }) {
  const likeliest = [...classes.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  const row = (index) =>
    element("li", { class: classes[index] === `${label}` && "top" },
      element("span", {}, classes[index]),
      element("progress", { value: probabilities[index] }),
      element("span", {}, `${(100 * probabilities[index]).toFixed(1)}%`),
    );
  return [
    element("div", { class: "verdict" },
      element("strong", { id: "label" }, `${label}`),
      element("figure", {}, picture(image, shape), element("figcaption", {}, "what it saw")),
    ),
    element("ul", {}, likeliest.slice(0, CLASSES_SHOWN).sort((a, b) => a - b).map(row)),
  ];
}

function clearCanvas() {
  pen.fillRect(0, 0, canvas.width, canvas.height);
}

function drawTo(event) {
  const zoom = canvas.width / canvas.clientWidth;
  const point = [event.offsetX * zoom, event.offsetY * zoom];
  pen.beginPath();
  pen.moveTo(...(lastPoint ?? point));
  pen.lineTo(...point);
  pen.stroke();
  lastPoint = point;
}

// The file itself is sent, so that the answer is the one that `lockstep predict` gives.
async function loadFile(file) {
  if (!file) return;
  content = file;
  clearCanvas();
  predict();
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap || content !== file) return;
  const zoom = canvas.width / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width * zoom, bitmap.height * zoom];
  pen.drawImage(bitmap, (canvas.width - width) / 2, (canvas.height - height) / 2, width, height);
}

Object.assign(pen, { fillStyle: "#000", strokeStyle: "#fff", lineWidth: PEN_WIDTH, lineCap: "round" });
clearCanvas();

canvas.onpointerdown = (event) => {
  if (content instanceof File) clearCanvas();
  canvas.setPointerCapture(event.pointerId);
  drawTo(event);
};
canvas.onpointermove = (event) => {
  if (lastPoint) drawTo(event);
};
canvas.onlostpointercapture = () => {
  lastPoint = null;
  canvas.toBlob((drawing) => {
    content = drawing;
    predict();
  });
};
byId("clear").onclick = () => {
  content = null;
  clearCanvas();
  predict();
};
byId("choose").onclick = () => byId("picture").click();
byId("picture").onchange = ({ target }) => {
  loadFile(target.files[0]);
  target.value = "";
};
byId("model").ondragover = (event) => event.preventDefault();
byId("model").ondrop = (event) => {
  event.preventDefault();
  loadFile(event.dataTransfer.files[0]);
};
