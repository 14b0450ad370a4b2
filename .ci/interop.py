"""Checks Lockstep against the libraries whose files it reads and writes.

Usage: interop.py BINARY [SAMPLE_WEIGHTS]

SAMPLE_WEIGHTS is sample_weight.pkl from Koki Saitoh's "Deep Learning from Scratch" (MIT licence).
Without it, the check of its import is left out.
"""

import io
import json
import pickle
import subprocess
import sys
import tempfile
from collections import OrderedDict
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).resolve().parent.parent / "bench"))
import handwriting
from contenders import MNIST
from peer import read_samples

BINARY = Path(sys.argv[1]).resolve()
SAMPLE_WEIGHTS = Path(sys.argv[2]).resolve() if len(sys.argv) > 2 else None
SCRATCH = tempfile.TemporaryDirectory()
PATHS = (Path(SCRATCH.name) / str(number) for number in count())
TEST = read_samples(MNIST, "t10k", (0, 255))


def lockstep(*words):
    output = subprocess.check_output([BINARY, *map(str, words)], text=True)
    return [json.loads(line) for line in output.splitlines()] if "--json" in words else output


def refusal(*words):
    process = subprocess.run([BINARY, *map(str, words)], capture_output=True, text=True)
    assert process.returncode == 1, process
    return process.stderr


def train(*words):
    return lockstep("train", *words, "--json", "--out", next(PATHS))[-1]


def saved(save, extension=""):
    path = next(PATHS).with_suffix(extension)
    save(path)
    return path


def pickled(value, protocol=4):
    return saved(lambda path: path.write_bytes(pickle.dumps(value, protocol)))


def imported(weights, *settings):
    return saved(lambda path: lockstep("import", weights, "--out", path, *settings))


def assert_agrees(model, probabilities):
    answers = lockstep("predict", model, "mnist", "--json")
    assert [answer["label"] for answer in answers] == probabilities.argmax(1).tolist()
    ours = np.array([answer["probabilities"] for answer in answers])
    assert ours.shape == (10_000, 10) and np.abs(ours - probabilities).max() < 2e-5


def check_onnx_runtime_and_pytorch_agree(model):
    onnx = saved(lambda path: lockstep("export", model, "--out", path), ".onnx")
    assert_agrees(model, onnxruntime.InferenceSession(onnx).run(None, {"pixels": TEST.images})[0])

    tensors, about = load_file(model), json.loads(safe_open(model, "pt").metadata()["lockstep"])
    black, white = about["pixel_range"]
    x = torch.from_numpy(TEST.images) / 255 * (white - black) + black
    for layer in range(len(tensors) // 2):
        x = getattr(torch, about["activation"])(x) if layer else x
        x = x @ tensors[f"layers.{layer}.weight"].T + tensors[f"layers.{layer}.bias"]
    assert_agrees(model, (x.softmax(1) if about["output"] == "softmax" else x.sigmoid()).numpy())

    npz = np.load(saved(lambda path: lockstep("export", model, "--out", path), ".npz"))
    assert all((npz[name] == tensor.numpy()).all() for name, tensor in tensors.items())


def check_the_sample_weights():
    model = imported(SAMPLE_WEIGHTS, "--set", "activation=sigmoid")
    assert lockstep("eval", model, "--json")[0]["correct"] == 9352
    together = lockstep("predict", model, "mnist", "--json")
    assert (np.array([answer["label"] for answer in together]) == TEST.labels).sum() == 9352
    for index in range(0, 10_000, 500):
        assert lockstep("predict", model, "mnist", "--index", index, "--json") == [together[index]]


def check_imports():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes) for sizes in pairwise([784, 30, 30, 10])]
    x = torch.from_numpy(TEST.images) / 255
    expected = layers[2](layers[1](layers[0](x).relu()).relu()).softmax(1).detach().numpy()

    def named(names, form=lambda tensor: tensor):
        tensors = (tensor.detach() for layer in layers for tensor in (layer.weight, layer.bias))
        return dict(zip(names.split(), map(form, tensors), strict=True))

    by_role = "input.weight input.bias hidden.weight hidden.bias output.weight output.bias"
    model = imported(saved(lambda path: save_file(named(by_role), path)))
    assert_agrees(model, expected)
    columns = named("W1 b1 W2 b2 W3 b3", lambda tensor: tensor.numpy().T)
    for weights in [
        saved(lambda path: save_file(named("8.weight 8.bias 10.weight 10.bias 12.w 12.b"), path)),
        saved(lambda path: np.savez(path, *columns.values()), ".npz"),
        saved(lambda path: np.savez_compressed(path, **columns), ".npz"),
        pickled(OrderedDict({name: array.astype(">f8") for name, array in columns.items()})),
        *(pickled(columns, protocol) for protocol in (2, 3, 4, 5)),
    ]:
        assert imported(weights).read_bytes() == model.read_bytes(), weights

    out = next(PATHS)
    extra = pickled({**columns, "running_mean": np.zeros(30), "running_var": np.zeros(30)})
    assert "not just the weights" in refusal("import", extra, "--out", out)
    own_format = saved(lambda path: torch.save(named(by_role), path))
    assert "safetensors" in refusal("import", own_format, "--out", out)


def check_data_forms():
    x = TEST.images[:600].round().astype(np.uint8).reshape(-1, 28, 28)
    y = TEST.labels[:600]
    parts = {"train": (x[:500], y[:500]), "test": (x[500:], y[500:])}

    def arrays(images, labels, names=("x_{}", "y_{}")):
        return {
            name.format(split): array
            for split, (x, y) in parts.items()
            for name, array in zip(names, (images(x), labels(y)), strict=True)
        }

    def npz(images=np.asarray, labels=np.asarray):
        return saved(lambda path: np.savez_compressed(path, **arrays(images, labels)), ".npz")

    def folder(name, write):
        top = saved(Path.mkdir)
        for split, (x, y) in parts.items():
            write(top / name.format(split), x, y)
        return top

    def parquet(path, x, y):
        def png(image):
            Image.fromarray(image).save(file := io.BytesIO(), "png")
            return {"bytes": file.getvalue(), "path": None}

        pyarrow.parquet.write_table(pyarrow.table({"image": [*map(png, x)], "label": y}), path)

    def rows(x, y):
        return np.c_[y, x.reshape(len(x), -1) / 255]

    def frame(path, x, y):
        pandas.DataFrame(x.reshape(len(x), -1)).assign(label=y).to_csv(path)

    def fingerprint(data):
        return train("softmax", "--set", "steps=10", "--data", data)["fingerprint"]

    clean = fingerprint(folder("{}.csv", lambda path, x, y: np.savetxt(path, rows(x, y))))
    book = arrays(lambda x: x.reshape(-1, 784), np.asarray, ("{}_img", "{}_label"))
    for data in [
        npz(),
        npz(lambda x: x[..., None] / 255, lambda y: np.eye(10)[y]),
        npz(lambda x: np.asfortranarray(x[:, None].astype(np.float32)), lambda y: y[:, None]),
        pickled(book, 5),
        folder("{}-00000-of-00001.parquet", parquet),
        folder("{}.csv.gz", frame),
    ]:
        assert fingerprint(data) == clean, data
    table = saved(lambda path: parquet(path, x[:1], y[:1])).read_bytes()
    for place in range(4, 700):
        damaged = saved(Path.touch)
        damaged.write_bytes(table[:place] + b"\0" + table[place + 1 :])
        assert subprocess.run(
            [BINARY, "data", "info", damaged], capture_output=True
        ).returncode in (0, 1)
    assert "a pixel is" in refusal("data", "info", npz(lambda x: x / 255 - 0.13))

    out = next(PATHS).with_suffix(".npz")
    lockstep("data", "convert", npz(), "--to", "npz", "--out", out)
    assert (np.load(out)["x_test"] == x[500:]).all() and (np.load(out)["y_test"] == y[500:]).all()


def check_pictures(model):
    folder = saved(Path.mkdir)
    for index, image in enumerate(TEST.images.round().astype(np.uint8)):
        Image.fromarray(image.reshape(28, 28)).save(folder / f"{index}.png")
    pictures, data = (lockstep("predict", model, what, "--json") for what in (folder, "mnist"))
    assert [a["probabilities"] for a in pictures] == [a["probabilities"] for a in data]

    grain = np.random.default_rng(0).normal(200, 8, (300, 400)).astype(np.uint8)
    for blank in [Image.new("L", (28, 28)), Image.new("RGBA", (90, 1)), Image.fromarray(grain)]:
        assert "blank" in refusal("predict", model, saved(blank.save, ".png"))
    accuracies = handwriting.accuracies(BINARY, model, 30, print)
    assert min(accuracies) >= 0.9 and np.mean(accuracies) >= 0.97, accuracies


quick = train()["model"]
check_onnx_runtime_and_pytorch_agree(quick)
check_onnx_runtime_and_pytorch_agree(train("sigmoid-online", "--set", "epochs=1")["model"])
if SAMPLE_WEIGHTS:
    check_the_sample_weights()
check_imports()
check_data_forms()
check_pictures(quick)
print(
    "interop: passed"
    if SAMPLE_WEIGHTS
    else "interop: passed, without the check of sample_weight.pkl"
)
