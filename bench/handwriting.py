"""Redraws MNIST's test digits as the pictures that people bring, and counts what `predict` gets.

Usage: handwriting.py MODEL [PICTURES_PER_KIND]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from contenders import BINARY, MNIST
from numpy.typing import NDArray
from peer import Floats, read_samples
from PIL import ExifTags, Image
from scipy import ndimage

BLACK, WHITE, BLUE, GREY = (0, 0, 0), (255, 255, 255), (30, 50, 170), (185, 180, 170)

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Kind:
    size: tuple[int, int] = (300, 300)  # Height and width.
    frame: int = 280  # The side to which the digit's 28 pixels grow.
    ink: Colour = BLACK
    paper: Colour | None = WHITE  # None is transparent.
    pen: int | None = None  # The strokes' width, if they are redrawn.
    grain: float = 0
    shade: float = 0
    ruled: bool = False
    cropped: bool = False
    turned: bool = False  # Stored on its side, as phones do.
    extension: str = "png"


KINDS = {
    "28 x 28, dark on light": Kind((28, 28), 28),
    "light on dark, BMP": Kind(ink=WHITE, paper=(25, 30, 25), extension="bmp"),
    "cropped to the strokes": Kind(cropped=True),
    "dark on transparent": Kind(paper=None, pen=9),
    "light on transparent": Kind(ink=WHITE, paper=None),
    "blue pen, turned by EXIF": Kind((300, 400), ink=BLUE, pen=7, turned=True, extension="jpg"),
    "grey and grainy": Kind(ink=(70, 70, 70), paper=GREY, pen=9, grain=12, extension="jpg"),
    "unevenly lit": Kind((360, 480), ink=BLUE, paper=GREY, pen=7, grain=4, shade=0.6),
    "faint ruled lines": Kind((400, 400), ink=BLUE, pen=7, grain=3, ruled=True),
    "a hairline in a large picture": Kind((1200, 1600), 840, pen=2),
    "small and far from the centre": Kind((600, 800), 56, paper=GREY, grain=4, extension="jpg"),
}


def thin(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Wears strokes down to their middle lines, by Zhang and Suen's rule, which grows few barbs."""
    clockwise = [(1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1)]
    mask, before = np.pad(mask, 1), None
    while before is None or (before != mask).any():
        before = mask
        for first in (2, 6):
            ring = np.array([np.roll(mask, shift, (0, 1)) for shift in clockwise])
            neighbours, runs = ring.sum(0), (ring & ~np.roll(ring, 1, 0)).sum(0)
            a, b, c, d = np.roll(ring, -first, 0)[::2]
            is_outer = (neighbours >= 3) & (neighbours <= 6) & (runs == 1) & ~(a & b & (c | d))
            mask = mask & ~is_outer
    return mask[1:-1, 1:-1]


def coverage(digit: Floats, kind: Kind) -> Floats:
    """How much ink each pixel of the digit's frame has, from 0 to 1."""

    def resized(values: Floats, side: int) -> Floats:
        return np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.BICUBIC))

    if kind.pen is None:
        return resized(digit, kind.frame).clip(0, 1)
    middle = thin(resized(digit, 112) > 0.35)
    distance = resized(ndimage.distance_transform_edt(~middle).astype(np.float32), kind.frame)
    # Between two diagonal neighbours the distance is half a pixel, not 0.
    return ((0.5 - distance) * kind.frame / 112 + kind.pen / 2).clip(0, 1)


def draw(digit: Floats, kind: Kind, rng: np.random.Generator, path: Path) -> None:
    ink = np.zeros(kind.size, np.float32)
    top, left = (rng.integers(side - kind.frame + 1) for side in kind.size)
    ink[top : top + kind.frame, left : left + kind.frame] = coverage(digit, kind)
    if kind.cropped:
        ink = ink[ndimage.find_objects((ink > 0.1).astype(int))[0]]
    share = ink[..., None]
    pixels = np.ones_like(share) * np.array(kind.paper or kind.ink, np.float32)
    if kind.ruled:
        y, x = np.indices(ink.shape)
        pixels[(y + x * rng.uniform(-0.03, 0.03)) % 70 < 2] = (195, 210, 235)
    pixels += (np.array(kind.ink, np.float32) - pixels) * share
    if kind.shade:
        y, x = np.indices(ink.shape) / np.array(ink.shape)[:, None, None]
        pixels *= 1 - kind.shade * np.hypot(y - rng.random(), x - rng.random())[..., None] / 1.4
    if kind.grain:
        pixels += rng.normal(0, kind.grain, share.shape)
    if kind.paper is None:
        pixels = np.dstack([pixels, 255 * ink])
    picture, exif = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Image.Exif()
    if kind.turned:
        picture, exif[ExifTags.Base.Orientation] = picture.rotate(90, expand=True), 6
    picture.save(path, exif=exif, compress_level=1)


def accuracies(binary: Path, model: Path, count: int, show: Callable[[str], object]) -> list[float]:
    """Of each kind, on digits of its own."""
    test, rng, results = read_samples(MNIST, "t10k"), np.random.default_rng(0), []
    order = rng.permutation(len(test.labels))
    for number, (name, kind) in enumerate(KINDS.items()):
        indices = order[number * count :][:count]
        with tempfile.TemporaryDirectory() as folder:
            for index in indices:
                path = Path(folder) / f"{index}.{kind.extension}"
                draw(test.images[index].reshape(28, 28), kind, rng, path)
            command = [str(binary), "predict", str(model), folder, "--json"]
            lines = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout.splitlines()
        answers = map(json.loads, lines)
        right = sum(a["label"] == test.labels[int(Path(a["file"]).stem)] for a in answers)
        results.append(right / count)
        show(f"| {name} | {right / count:.1%} |")
    return results


if __name__ == "__main__":
    accuracies(BINARY, Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 300, print)
