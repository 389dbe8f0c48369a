"""Public data sets by name: from the cache folder or a system package, else by download."""

import gzip
import http.client
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seawall.data.images import ImageSet, from_arrays
from seawall.runtime.errors import InputError
from seawall.runtime.locks import locked
from seawall.runtime.progress import tell
from seawall.runtime.storage import cache_folder

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"
DEBIAN_DATA = Path("/usr/share/datasets")
DOWNLOAD_ERRORS = OSError, RuntimeError, http.client.HTTPException


def _source(name: str) -> type:
    # Imported on use: it takes seconds, and cached IDX files need none of it.
    import torchvision.datasets

    source: type = getattr(torchvision.datasets, name)
    return source


def _downloading(folder: Path) -> AbstractContextManager[None]:
    """One process downloads. The others wait, and then find the files there."""
    folder.mkdir(parents=True, exist_ok=True)
    return locked(folder / ".lock", wait=True)


def _download_failed(name: str, folder: Path, urls: list[str], error: Exception) -> InputError:
    listed = "".join(f"\n  {url}" for url in urls)
    return InputError(f"Could not download {name} ({error}). Put these files in {folder}:{listed}")


def _read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and it will be downloaded again.") from None


@dataclass(frozen=True)
class IdxSet:
    name: str
    source: str
    class_names: tuple[str, ...]

    def __call__(self, train: bool) -> ImageSet:
        files = [f"{'train' if train else 't10k'}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1")]
        cache = cache_folder() / self.name
        whole = [place for place in (cache, DEBIAN_DATA / self.name) if all((place / f).is_file() for f in files)]
        if not whole:
            self._download(cache, files)
        pixels, labels = (_read_idx((whole or [cache])[0] / file) for file in files)
        return from_arrays(pixels, labels, self.class_names)

    def _download(self, folder: Path, files: list[str]) -> None:
        from torchvision.datasets.utils import download_url

        source = vars(_source(self.source))
        mirror, checksums = source["mirrors"][0], dict(source["resources"])
        try:
            with _downloading(folder):
                for file in files:
                    if not (folder / file).is_file():
                        tell(f"Downloading {file} to {folder}")
                        download_url(mirror + file, folder, f"{file}.partial", checksums[file])
                        (folder / f"{file}.partial").replace(folder / file)
        except DOWNLOAD_ERRORS as error:
            raise _download_failed(self.name, folder, [mirror + file for file in checksums], error) from None


def _cifar(name: str, train: bool) -> ImageSet:
    source, folder = _source(name.upper()), cache_folder() / name
    try:
        loaded = source(folder, train=train)  # with no lock, since a full cache may be read-only
    except RuntimeError:  # files are missing, or half unpacked
        try:
            with _downloading(folder):
                loaded = source(folder, train=train, download=True)
        except DOWNLOAD_ERRORS as error:
            raise _download_failed(name, folder, [vars(source)["url"]], error) from None
    return from_arrays(loaded.data, loaded.targets, tuple(loaded.classes))


def _sample(train: bool) -> ImageSet:
    split = "train" if train else "test"
    with np.load(SAMPLE) as arrays:
        return from_arrays(arrays[f"x_{split}"], arrays[f"y_{split}"], FASHION_CLASSES)


# Each takes whether to load the training set or the test set, and reads that one alone.
NAMED: dict[str, Callable[[bool], ImageSet]] = {
    "fashion-mnist": IdxSet("fashion-mnist", "FashionMNIST", FASHION_CLASSES),
    "mnist": IdxSet("mnist", "MNIST", tuple("0123456789")),
    "cifar10": partial(_cifar, "cifar10"),
    "cifar100": partial(_cifar, "cifar100"),
    "sample": _sample,
}
