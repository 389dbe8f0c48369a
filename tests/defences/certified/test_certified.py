import json

import pytest
import torch

import seawall
from seawall.data.sources import load_training

SHORT = {"batch_size": 64, "checks": 1}


def test_the_default_audit_proves_most_of_a_certified_model_as_its_last_check_did(tmp_path, sample):
    model = seawall.train("certified", "sample", tmp_path, epochs=2, settings=SHORT | {"width": 0.5}, progress=False)
    result = seawall.audit(model, sample, 0.06, progress=False)
    assert result.reliable
    assert 0.6 < result.certified_accuracy <= result.robust_accuracy
    check = json.loads((tmp_path / "run.json").read_text())["kept"]
    validation = seawall.audit(model, load_training("sample")[1].batch(), 0.06, progress=False)
    assert 0.5 < check["robust_accuracy"] <= validation.certified_accuracy <= validation.robust_accuracy


def test_an_ecoc_ensemble_is_proved_through_its_decoder(sample):
    settings = SHORT | {"bits": 8, "heads": 4, "width": 0.4}
    model = seawall.train("ecoc-certified", "sample", epochs=2, settings=settings, progress=False)
    assert seawall.audit(model, sample, 0.06, effort="quick", progress=False).certified_accuracy > 0.5


def test_a_users_folder_of_colour_photos(photos):
    model = seawall.train("certified", photos, eps="4/255", settings={"width": 0.25}, progress=False)
    assert seawall.audit(model, photos, "4/255", progress=False).certified_accuracy > 0.9


@pytest.mark.parametrize("recipe", ["certified", "ecoc-certified"])
def test_the_loss_at_the_centre_teaches_images_that_are_past_the_cap(recipe, sample):
    def clean_accuracy(centre_weight):
        settings = SHORT | {"width": 0.25, "eps_warmup": 0, "loss_cap": 0.01, "centre_weight": centre_weight}
        settings |= {"bits": 8, "heads": 8} if recipe == "ecoc-certified" else {}
        model = seawall.train(recipe, "sample", eps=0.02, epochs=0.5, settings=settings, progress=False)
        return seawall.audit(model, sample, 0, progress=False).clean_accuracy

    assert clean_accuracy(0.3) > clean_accuracy(0) + 0.1


def test_shrinkage_leaves_the_weights_sparser():
    def spread(shrinkage):
        settings = SHORT | {"width": 0.2, "shrinkage": shrinkage}
        model = seawall.train("certified", "sample", epochs=0.5, settings=settings, progress=False)
        hidden = max(model.parameters(), key=torch.Tensor.numel)
        return hidden.abs().sum() / hidden.norm()

    assert spread(0.5) < 0.8 * spread(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"eps": 1, "settings": {"norm": "l2"}}, "Linf norm alone"), ({"settings": {"network": "cnn"}}, "SiLU")],
)
def test_what_intervals_cannot_train_is_refused(options, message):
    with pytest.raises(seawall.InputError, match=message):
        seawall.train("certified", "sample", progress=False, **options)
