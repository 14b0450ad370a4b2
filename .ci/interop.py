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
from itertools import count, pairwise, product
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
from layers_torch import build_sequential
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


def with_tensors(network):
    return [module for module in network if module.state_dict()]


def check_onnx_runtime_and_pytorch_agree(model):
    onnx = saved(lambda path: lockstep("export", model, "--out", path), ".onnx")
    assert_agrees(model, onnxruntime.InferenceSession(onnx).run(None, {"pixels": TEST.images})[0])

    tensors, about = load_file(model), json.loads(safe_open(model, "pt").metadata()["lockstep"])
    black, white = about["pixel_range"]
    x = torch.from_numpy(TEST.images) / 255 * (white - black) + black
    if about["format"] == 1:
        for layer in range(len(tensors) // 2):
            x = getattr(torch, about["activation"])(x) if layer else x
            x = x @ tensors[f"layers.{layer}.weight"].T + tensors[f"layers.{layer}.bias"]
    else:
        network = build_sequential(about["layers"], (28, 28, 1), 10).eval()
        for number, module in enumerate(with_tensors(network)):
            names = (name for name in module.state_dict() if name != "num_batches_tracked")
            module.load_state_dict({name: tensors[f"layers.{number}.{name}"] for name in names})
        x = network(x.reshape(-1, 1, 28, 28)).detach()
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

    out, names = next(PATHS), "a,b,c,d,e,f,g,h,i, j"
    named_model = imported(weights, "--classes", names)
    assert json.loads(safe_open(named_model, "pt").metadata()["lockstep"])["classes"][9] == "j"
    assert "10 outputs" in refusal("import", weights, "--classes", "a,b", "--out", out)
    extra = pickled({**columns, "running_mean": np.zeros(30), "running_var": np.zeros(30)})
    assert "not just the weights" in refusal("import", extra, "--out", out)
    own_format = saved(lambda path: torch.save(named(by_role), path))
    assert "safetensors" in refusal("import", own_format, "--out", out)


def dropout_draws(sample):
    """The first 16-bit numbers of a sample's ChaCha8 stream, for seed 0 and the first epoch."""
    key = np.array([0, 5, 0, sample], "<u8").tobytes()
    first = np.tile(np.frombuffer(b"expand 32-byte k" + key + bytes(16), "<u4")[:, None], 64)
    first[12] = range(64)
    words = first.copy()
    for slant, a in product([0, 1] * 4, range(4)):
        b, c, d = (4 * row + (a + row * slant) % 4 for row in (1, 2, 3))
        for total, addend, turned, bits in [
            (a, b, d, 16),
            (c, d, b, 12),
            (a, b, d, 8),
            (c, d, b, 7),
        ]:
            words[total] += words[addend]
            value = words[turned] ^ words[total]
            words[turned] = value << bits | value >> (32 - bits)
    return (words + first).T.copy().view("<u2").ravel()


def check_ten_steps_of_every_layer():
    layers = [
        "conv(6, (3, 5), padding=1)",
        "batch_norm",
        "relu",
        "max_pool(3, stride=1, padding=1)",
    ]
    layers += ["conv(20, 3, stride=2, padding=2)", "max_pool(2)", "tanh", "dropout(0.25)"]
    layers += ["conv(8, 2)", "sigmoid", "global_max_pool", "dense(12)", "batch_norm", "relu"]
    torch.manual_seed(0)
    x, y = torch.randint(256, (400, 9, 14, 3), dtype=torch.uint8), torch.arange(400) % 4
    data = saved(lambda path: np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y), ".npz")
    inputs = x.permute(0, 3, 1, 2).double() / 255

    def imported_from(network, layers):
        weights = saved(lambda path: save_file(network.state_dict(), path))
        return imported(weights, "--shape", "9x14x3", "--set", f"layers={layers}")

    def assert_predicts_as(network, model):
        expected = network.double().eval()(inputs).softmax(1).detach().numpy()
        ours = [answer["probabilities"] for answer in lockstep("predict", model, data, "--json")]
        onnx = saved(lambda path: lockstep("export", model, "--out", path), ".onnx")
        pixels = {"pixels": x.flatten(1).float().numpy()}
        for found in (ours, onnxruntime.InferenceSession(onnx).run(None, pixels)[0]):
            assert np.abs(found - expected).max() < 2e-5

    for few in (
        ["dense(5)", "relu"],
        ["dense(5)", "batch_norm"],
        ["tanh", "batch_norm", "conv(3, 2)", "dense(5)"],
    ):
        network = build_sequential(few, (9, 14, 3), 4)
        assert_predicts_as(network, imported_from(network, few))

    network = build_sequential(layers, (9, 14, 3), 4)
    start = imported_from(network, layers)
    settings = ["steps=10", "batch_size=40", "shuffle=false", "learning_rate=0.05", "momentum=0.5"]
    flags = [word for setting in [f"layers={layers}", *settings] for word in ("--set", setting)]
    recipe = saved(lambda path: path.write_text("weight_decay = 0.01"))
    model = train(recipe, *flags, "--data", data, "--from", start)["model"]

    optimizer = torch.optim.SGD(network.double().parameters(), 0.05, 0.5, weight_decay=0.01)
    for step, samples in enumerate(torch.arange(400).split(40)):
        values = inputs[samples]
        for module in network:
            # This momentum is PyTorch's 0.1, corrected for the running statistics' start.
            module.momentum = 0.1 / (1 - 0.9 ** (step + 1))
            if isinstance(module, torch.nn.Dropout):
                # Lockstep draws position by position, for channels that fill whole lines of 16.
                draws = np.stack([dropout_draws(sample)[: 3 * 3 * 32] for sample in samples])
                is_kept = draws.reshape(40, 3, 3, 32)[..., :20].transpose(0, 3, 1, 2) >= 2**14
                values = values * torch.from_numpy(is_kept) / 0.75
            else:
                values = module(values)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(values, y[samples]).backward()
        optimizer.step()

    before, after, modules = load_file(start), load_file(model), with_tensors(network)
    assert len(after) == 18
    for name, found in after.items():
        _, number, tensor = name.split(".")
        expected = getattr(modules[int(number)], tensor).detach()
        error, moved = ((expected - values).abs().max() for values in (found, before[name]))
        assert error < 1e-3 * moved + 1e-6, (name, error, moved)
    assert_predicts_as(network, model)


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
cnn = train("cnn")
assert cnn["test_accuracy"] >= 0.99, cnn
check_onnx_runtime_and_pytorch_agree(cnn["model"])
check_ten_steps_of_every_layer()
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
