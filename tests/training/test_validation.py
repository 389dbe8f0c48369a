import pytest
import torch
from torch import nn
from training_helpers import train

import seawall
from seawall.data.images import ImageSet
from seawall.training.objectives import CrossEntropy
from seawall.training.optimiser import Schedule
from seawall.training.phase import Phase
from seawall.training.validation import Check, Validator, best_check, diagnose


def test_catastrophic_overfitting_and_collapse_are_reported_and_the_best_checkpoint_kept():
    healthy = Check(100, 1.0, 0.8, 0.1, False, 0.6)
    overfitted, collapsed = Check(200, 0.2, 0.9, 0.1, False, 0.05), Check(200, 2.3, 0.7, 1.0, True, 0.7)
    assert diagnose([healthy]) == []
    for last, word in (overfitted, "Catastrophic overfitting"), (collapsed, "collapsed"):
        assert best_check([healthy, last]) is healthy
        assert word in diagnose([healthy, last])[0]


def test_a_model_that_never_became_robust_is_reported():
    assert "did not become robust" in diagnose([Check(100, 1.0, 0.4, 0.2, False, 0.01)])[0]
    assert diagnose([Check(100, 1.0, 0.4, 0.2, False, 0.15)]) == []
    assert diagnose([Check(100, 1.0, 0.4, 0.2, False, None)]) == []


def test_the_most_robust_weights_are_the_ones_returned(bars, monkeypatch):
    weights = []

    def check(self, model, threat, step, loss, learnt):
        weights.append({name: value.clone() for name, value in model.state_dict().items()})
        return Check(step, loss, 0.9, 0.4, False, [0.2, 0.7, 0.3][len(weights) - 1])

    monkeypatch.setattr(Validator, "check", check)
    model = train("pgd-at", bars, epochs=3, settings={"checks": 3})
    torch.testing.assert_close(model.state_dict(), weights[1], rtol=0, atol=0)


def answered(right=(0, 0), wrong=(0, 0)):
    """Images of two classes. Each one's single pixel is the answer that the model gives it."""
    counts = torch.tensor([*right, *wrong])
    labels, answers = (torch.tensor(row).repeat_interleave(counts) for row in ([0, 1, 0, 1], [0.0, 1, 1, 0]))
    return ImageSet(answers.view(-1, 1, 1, 1), labels)


@pytest.mark.parametrize(
    ("validation", "training", "collapsed"),
    [
        pytest.param(answered((92, 8)), answered((920, 80)), False, id="perfect, on 92 to 8"),
        pytest.param(answered((990, 10)), answered((990, 10)), False, id="perfect, on 99 to 1"),
        pytest.param(answered((92, 0), (0, 8)), answered((920, 0), (0, 80)), True, id="always the first"),
        pytest.param(answered((88, 0), (4, 8)), answered((880, 2), (40, 78)), True, id="the first, with noise"),
        pytest.param(answered((12, 0), (0, 1)), answered((92, 7), (0, 1)), False, id="one rare image, missed"),
        pytest.param(answered((12, 0)), answered((92, 0), (0, 8)), True, id="no rare image, collapsed"),
        pytest.param(answered((12, 0)), answered((92, 8)), False, id="no rare image, healthy"),
    ],
)
def test_a_collapse_is_told_from_unequal_classes(validation, training, collapsed):
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2))
    model.load_state_dict({"1.weight": torch.tensor([[-1.0], [1.0]]), "1.bias": torch.tensor([0.5, -0.5])})
    phase = Phase(CrossEntropy(), Schedule(1, 1, 1))
    assert Validator(training, validation).check(model, phase, step=1, loss=0.1, learnt=1).collapsed == collapsed


def test_a_runs_warnings_travel_with_its_model(bars, tmp_path):
    labels = (torch.arange(300) % 25 < 2).long()
    blank = train("simple", (torch.full_like(bars[0], 0.5), labels), tmp_path / "run", epochs=3)
    assert "Training collapsed" in blank.about.warnings[0]
    assert seawall.load(tmp_path / "run").about.warnings == blank.about.warnings
    learnable = 0.2 * bars[0] + 0.8 * labels[:, None, None, None]
    assert train("simple", (learnable, labels), epochs=6, settings={"network": "cnn"}).about.warnings == ()
