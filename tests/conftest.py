import subprocess
import sys

import hypothesis
import numpy as np
import pytest
from oracle import Case, linear_case
from PIL import Image

import seawall
from seawall.cli.app import main
from seawall.data.sources import load_test

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, 3 * 10**9))
from seawall.cli.app import main
main(sys.argv[1:])
"""


def run_within_3_gigabytes(folder, *arguments):
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on memory")
    subprocess.run([sys.executable, "-c", CAPPED, *arguments], cwd=folder, check=True)


def write_photos(folder, counts=None, seed=0):
    """Noisy patches, with one colour for each class."""
    generator = np.random.default_rng(seed)
    for label, (name, count) in enumerate((counts or {"bird": 10, "cat": 40, "dog": 20}).items()):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(0, 120, (16, 16, 3)) + 120 * (np.arange(3) == label % 3)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def case():
    return linear_case()


@pytest.fixture(scope="session")
def sample():
    return load_test("sample").sample(100, seed=0).batch()


@pytest.fixture(scope="session")
def cnn_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "cnn"
    settings = {"width": 0.25, "attack_steps": 1, "batch_size": 64, "checks": 1}
    seawall.train("pgd-at", "sample", folder, epochs=2, settings=settings, progress=False)
    return folder


@pytest.fixture(scope="session")
def ecoc_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "ecoc"
    settings = {"network": "cnn", "width": 0.25, "bits": 8, "heads": 2, "checks": 1}
    seawall.train("ecoc", "sample", folder, epochs=1, settings=settings, progress=False)
    return folder


@pytest.fixture
def cnn(cnn_run, sample):
    """A small PGD-trained network with real images."""
    return Case(seawall.load(cnn_run), *sample)


@pytest.fixture
def cli(capsys):
    """Runs a command. Returns its exit status, its standard output and its standard error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
