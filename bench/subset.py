"""A part of a data set, for workloads whose whole epochs would take minutes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from idx import read_split, write_split


@contextmanager
def subset(source: Path, samples: int, batch_size: int, zoom: int = 1) -> Iterator[Path]:
    """A temporary folder of IDX files, with as many whole batches as fit in `samples`.

    Its test set is a sixth of that, as MNIST's is. Each pixel is repeated `zoom` times each way.
    """
    train, test = (read_split(source, prefix) for prefix in ("train", "t10k"))
    count = min(samples, len(train[1])) // batch_size * batch_size
    splits = [("train", train, count), ("t10k", test, count // 6)]
    with tempfile.TemporaryDirectory() as folder:
        for prefix, (images, labels), size in splits:
            # The source may be sorted by class.
            chosen = np.random.default_rng(0).permutation(len(labels))[:size]
            enlarged = images[chosen].repeat(zoom, axis=1).repeat(zoom, axis=2)
            write_split(Path(folder), prefix, enlarged, labels[chosen])
        yield Path(folder)
