"""Reads and writes IDX files of bytes, under MNIST's names."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def read_split(folder: Path, prefix: str) -> tuple[Bytes, Bytes]:
    """The images as (samples, height, width, channels), and the labels."""
    images, labels = (_read(folder, f"{prefix}-{kind}-idx*") for kind in ("images", "labels"))
    return images.reshape(*images.shape[:3], -1), labels


def write_split(folder: Path, prefix: str, images: Bytes, labels: Bytes) -> None:
    for kind, array in (("images", images), ("labels", labels)):
        header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
        (folder / f"{prefix}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())


def _read(folder: Path, pattern: str) -> Bytes:
    path = min(folder.glob(pattern), default=None)
    if path is None:
        raise FileNotFoundError(f"{folder} has no file named like {pattern}")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    sizes = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + sizes.nbytes).reshape(sizes)
