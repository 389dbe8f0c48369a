import hypothesis
import pytest
from oracle import Case, linear_case

import seawall
from seawall.cli.app import main
from seawall.data.sources import load_test

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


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
