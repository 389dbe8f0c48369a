import gzip
import shutil
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torchvision

import seawall
from seawall.data import named
from seawall.data.sources import load_test, load_training


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise urllib.error.URLError("no network")

    monkeypatch.setenv("SEAWALL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(named, "DEBIAN_DATA", tmp_path / "debian")
    monkeypatch.setattr(torchvision.datasets.utils, "download_url", refuse)


def write_idx(folder, split, count):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {
        "images-idx3": np.random.default_rng(0).integers(256, size=(count, 28, 28)),
        "labels-idx1": np.arange(count) % 10,
    }
    for name, values in arrays.items():
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (folder / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes()))
    return arrays["images-idx3"]


@pytest.mark.parametrize("place", ["cache", "debian"])
def test_a_set_comes_from_the_cache_or_from_debian(tmp_path, place):
    pixels = write_idx(tmp_path / place / "fashion-mnist", "t10k", 20)
    images = load_test("fashion-mnist")
    assert (images.pixels[:, 0].numpy() == pixels).all()
    assert images.class_names[9] == "Ankle boot"


def test_training_needs_no_test_files(tmp_path):
    write_idx(tmp_path / "cache" / "mnist", "train", 200)
    assert [len(part) for part in load_training("mnist")] == [180, 20]


def test_a_download_lands_in_the_cache(tmp_path, monkeypatch):
    write_idx(tmp_path / "server", "t10k", 20)

    def download(url, folder, name, checksum):
        folder.mkdir(parents=True, exist_ok=True)
        (tmp_path / "server" / url.rpartition("/")[2]).rename(folder / name)

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download)
    assert len(load_test("mnist")) == len(load_test("mnist")) == 20


def test_of_two_ranks_one_downloads(tmp_path, monkeypatch):
    write_idx(tmp_path / "server", "t10k", 20)
    fetched = []

    def download(url, folder, name, checksum):
        fetched.append(url)
        time.sleep(0.1)
        shutil.copy(tmp_path / "server" / url.rpartition("/")[2], folder / name)

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download)
    with ThreadPoolExecutor(2) as pool:
        assert list(map(len, pool.map(load_test, ["mnist", "mnist"]))) == [20, 20]
    assert len(fetched) == 2
    assert [path.suffix for path in (tmp_path / "cache/mnist").iterdir()] == [".gz", ".gz"]


def test_of_two_ranks_one_unpacks_cifar(monkeypatch):
    unpacked = []

    def cifar(folder, train, download=False):
        if download and not unpacked:
            time.sleep(0.1)
            unpacked.append(folder)
        if not unpacked:
            raise RuntimeError("Dataset not found or corrupted.")
        return SimpleNamespace(data=np.zeros((2, 32, 32, 3), np.uint8), targets=[0, 1], classes=["a", "b"])

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", cifar)
    with ThreadPoolExecutor(2) as pool:
        assert [images.given_as for images in pool.map(load_test, ["cifar10", "cifar10"])] == ["NCHW", "NCHW"]
    assert len(unpacked) == 1


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("fashion-mnist", "train-images-idx3-ubyte.gz"),
        ("cifar10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
    ],
)
def test_a_failed_download_says_which_files_to_put_where(tmp_path, name, file):
    with pytest.raises(seawall.InputError) as error:
        load_test(name)
    assert str(tmp_path / "cache" / name) in str(error.value)
    assert file in str(error.value)


def test_a_damaged_file_is_named(tmp_path):
    write_idx(tmp_path / "cache" / "mnist", "t10k", 20)
    path = tmp_path / "cache" / "mnist" / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(seawall.InputError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        load_test("mnist")


def test_the_bundled_sample_is_small_and_credited():
    assert named.SAMPLE.stat().st_size < 4e6
    assert "Zalando" in (named.SAMPLE.parent / "LICENSE").read_text()
