"""What a reader who is no expert takes from a page."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from audit_helpers import LINEAR, as_text
from oracle import Case, linear_case
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms.functional import pil_to_tensor

import seawall
from seawall.data.sources import load_training
from seawall.report import summary
from seawall.report.terminal import stage_table


def page_of(result):
    return (result.folder / "report.html").read_text()


def cards(result):
    return as_text(page_of(result).partition('<div class="cards">')[2].partition('<div class="summary">')[0])


def test_the_page_opens_with_what_was_tested_in_plain_words(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = linear_case(classes=2)
    np.savez("digits.npz", x_train=case.x[:9], y_train=case.y[:9], x_test=case.x, y_test=case.y)
    (tmp_path / "linear.py").write_text(LINEAR)
    save_file(case.model.state_dict(), "best.safetensors")
    cli(
        "audit", "linear.py:build", "--weights", "best.safetensors", "--data", "digits.npz", "--eps", "8/255", "--n", 40
    )
    page = as_text((tmp_path / "seawall-audit/report.html").read_text())
    opening = page.partition("For experts")[0]
    assert "with the weights best.safetensors, on 40 of the 100 images from the test split of digits.npz" in opening
    assert "a change of up to 8 of the 255 brightness levels to every pixel (Linf 8/255)" in opening
    parts = (
        "What was tested",
        "The result",
        "How sure",
        "What to do next",
        "budget looks like",
        "A break is",
        "taken for",
    )
    assert list(map(opening.index, parts)) == sorted(map(opening.index, parts))
    assert "passes" not in opening
    assert "0.0313725" not in page


def test_trust_in_a_figure_is_no_praise_of_a_weak_model(case, tmp_path):
    result = case.audit(eps=0.05, out=tmp_path)
    assert result.reliable
    assert result.robust_accuracy < 0.2
    assert "reliable" not in cards(result)
    assert "for the measurement and not for the model" in page_of(result)
    assert "train against it" in summary.summarise(result).advice


def test_the_card_warns_of_training_images_and_of_chance(cnn_run, case, tmp_path):
    seen = load_training("sample")[0].sample(20, seed=0)
    trained = seawall.audit(seawall.load(cnn_run), (seen.pixels, seen.labels), 0, out=tmp_path / "a", progress=False)
    assert "was trained on 20 of these images" in cards(trained)
    assert "near chance" in cards(Case(case.model, case.x, case.y.roll(1)).audit(out=tmp_path / "b"))


def test_a_comparison_names_the_winner_and_never_ranks_a_cut_short_audit(case, tmp_path):
    weak = linear_case()
    weak.model[1].bias.data[0] += 3
    results = [weak.audit(), case.audit(minutes=1e-9), case.audit()]
    assert results[1].robust_accuracy > results[2].robust_accuracy
    found = seawall.compare(results, tmp_path, names=["weak", "hasty", "sound"])
    assert found.verdict.startswith("sound is the most robust")
    assert "hasty is not ranked: its figure is cut short" in found.verdict
    page = (tmp_path / "report.html").read_text()
    links = re.findall(r'<a href="#([^"]+)">(\w+)</a></td>\s*<td>(\w+)', page)
    assert [link[1:] for link in links] == [("sound", "1"), ("weak", "2"), ("hasty", "none")]
    assert all(f'<summary>{name}</summary><div id="{place}">' in page for place, name, _ in links)
    assert "ms an image" not in page


@pytest.mark.parametrize("eps", [[0.5 / 255, 4 / 255], None])
def test_every_picture_of_the_gallery_fools_the_model_and_has_its_size(eps, tmp_path):
    case = linear_case(count=200)
    page = page_of(seawall.audit(case.model, (case.x, case.y), eps, out=tmp_path, proofs=False, progress=False))
    shown = re.findall(r'(?s)"Image (\d+)">.*?perturbation">.*?base64,([^"]+)".*?by Linf ([\d.]*\d)', page)
    assert len(shown) > 3
    for index, picture, size in shown:
        pixels = pil_to_tensor(Image.open(io.BytesIO(base64.b64decode(picture))))[None] / 255
        assert case.model(pixels).argmax() != case.y[int(index)]
        assert float((pixels - case.x[int(index)]).abs().max()) == pytest.approx(float(size), rel=0.01)


def test_the_weakest_class_comes_first_in_the_table_and_the_gallery(tmp_path):
    case = linear_case(classes=25, count=500)
    rows = case.robust(eps=0.008) | (case.y == 24) & (case.model(case.x).argmax(1) == 24) | (torch.arange(500) % 9 == 0)
    rows &= ~(case.robust(eps=0.008) & (case.y == 24))
    page = page_of(Case(case.model, case.x[rows], case.y[rows]).audit(eps=0.008, out=tmp_path))
    assert re.search(r"the weakest first class robust clean images 24 0.0%", as_text(page))
    assert re.search(r"<figcaption>(\d+) &rarr;", page)[1] == "24"


def test_the_table_of_attacks_adds_up_to_the_audits_passes(cnn_run, sample):
    model = seawall.train("sodef", "sample", epochs=1, backbone=cnn_run, progress=False)
    result = seawall.audit(model, sample, 0.06, n=10, effort="quick", progress=False)
    table = stage_table(result)
    assert "the audit of the backbone alone" in [row[0] for row in table.rows]
    assert sum(int(row[table.header.index("passes")].replace(",", "")) for row in table.rows) == result.passes


def test_text_fits_what_is_shown(ecoc_run, tmp_path):
    page = as_text(page_of(seawall.audit(seawall.load(ecoc_run), "sample", 0.01, n=1, out=tmp_path, progress=False)))
    assert "on 1 image," in page
    assert not re.search(r"\b1 images|class \d|short attack on validation", page)


def test_a_result_prints_as_a_few_lines_and_shows_its_summary_in_a_notebook(case):
    for result in case.audit(), case.distances():
        assert str(result).count("\n") == 2
        assert len(repr(result)) < 250
        assert "What was tested" in result._repr_html_()


def test_seeds_of_one_recipe_get_a_mean_and_a_spread(sample):
    def audited(seed, epochs=1):
        settings = {"network": "cnn", "width": 0.1, "checks": 1}
        model = seawall.train("simple", sample, epochs=5 * epochs, settings=settings, seed=seed, progress=False)
        return seawall.audit(model, sample, 0.01, effort="quick", proofs=False, seed=seed, n=60, progress=False)

    results = [audited(0), audited(1), audited(2), audited(3, epochs=2)]
    (row,) = seawall.compare(results, names=list("abcd")).recipes.rows
    shares = 100 * torch.tensor([result.robust_accuracy for result in results[:3]])
    assert (*row[:4], row[-1]) == ("simple", "3", f"{shares.mean():.1f}", f"{shares.std():.1f}", "a, b, c")


def test_the_sample_follows_its_own_seed_and_can_be_the_first_images(case):
    def images(**options):
        return case.audit(eps=0, n=10, **options).original

    assert torch.equal(images(seed=1), images())
    assert not torch.equal(images(sample=1), images())
    assert torch.equal(images(sample="first"), case.x[:10])
