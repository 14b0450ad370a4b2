"""Times loading CSV beside pandas, and `eval` beside ONNX Runtime, on the same cores."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import onnxruntime
import pandas
from contenders import BINARY, MNIST
from peer import core_count, read_samples

ROUNDS = 9


def lockstep(*words: object) -> str:
    return subprocess.check_output([BINARY, *map(str, words)], text=True, stderr=subprocess.DEVNULL)


def timed(work: Callable[[], object]) -> float:
    time.sleep(0.2)  # ONNX Runtime's threads spin for a while after their work.
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(name: str, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
    own, peer = map(median, zip(*((ours(), theirs()) for _ in range(ROUNDS)), strict=True))
    print(f"| {name} | {own:.3f} | {peer:.3f} | {peer / own:.1f} |", flush=True)


def main(folder: Path) -> None:
    table, model, onnx = folder / "csv/train.csv", folder / "model.safetensors", folder / "m.onnx"
    lockstep("data", "convert", "mnist", "--to", "csv", "--out", table.parent)
    lockstep("train", "--out", folder)
    lockstep("export", model, "--out", onnx)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    session = onnxruntime.InferenceSession(onnx, options)
    images = read_samples(MNIST, "t10k", (0, 255)).images

    def whole_evaluation() -> None:
        test = read_samples(MNIST, "t10k", (0, 255))
        outputs = onnxruntime.InferenceSession(onnx, options).run(None, {"pixels": test.images})
        (outputs[0].argmax(1) == test.labels).mean()

    def classification() -> float:
        time.sleep(0.2)
        return float(json.loads(lockstep("eval", model, "--json"))["seconds"])

    print("| Seconds for | Lockstep | Peer | Times faster |\n| --- | --- | --- | --- |")
    compare(
        "60,000 rows of CSV; `pandas.read_csv`",
        lambda: timed(lambda: lockstep("data", "show", table, "--index", 0)),
        lambda: timed(lambda: pandas.read_csv(table, header=None)),
    )
    compare(
        "`eval`, from the files; ONNX Runtime",
        lambda: timed(lambda: lockstep("eval", model)),
        lambda: timed(whole_evaluation),
    )
    compare(
        "`eval`, only classifying; ONNX Runtime",
        classification,
        lambda: timed(lambda: session.run(None, {"pixels": images})[0].argmax(1)),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
