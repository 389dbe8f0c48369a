"""An honest audit verifies, and an edited or forged one does not."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from audit_helpers import edit_summary, edit_tensors, forge, with_noise, without_examples
from oracle import Case, Wrapped, linear_case
from torch import nn

import seawall
from seawall.auditing import checks
from seawall.auditing.evidence import Examples

VERSION_1 = Path(__file__).parents[1] / "auditing/audits-0.1.0"
EDITS = {
    "robust_accuracy": lambda fields: fields.update(robust_accuracy=0.99),
    "clean_accuracy": lambda fields: fields.update(clean_accuracy=0.999),
    "eps": lambda fields: fields.update(eps=0.3),
    "norm": lambda fields: fields.update(norm="l2"),
    "interval": lambda fields: fields.update(interval=[0.9, 1.0]),
    "reliable": lambda fields: fields.update(reliable=not fields["reliable"]),
    "cut_short": lambda fields: fields.update(cut_short=True),
    "effort": lambda fields: fields.update(effort="thorough"),
    "protocol": lambda fields: fields.update(protocol="autoattack"),
    "images": lambda fields: fields.update(images=10_000),
    "curve": lambda fields: fields["curve"][0].update(robust_accuracy=0.99),
    "certified": lambda fields: fields.update(certified=1.0),
}
NEW_EDITS = {
    "checks": lambda fields: fields["checks"].pop(),
    "findings": lambda fields: fields["findings"].append("All is well."),
    "stages": lambda fields: fields["stages"][0].update(passes=10**9),
    "provenance.weights": lambda fields: fields["provenance"].update(weights="0" * 64),
}


@pytest.fixture(scope="module")
def audited(cnn_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audits") / "cnn"
    return seawall.audit(seawall.load(cnn_run), "sample", [0.06, 0.1], effort="quick", n=30, out=folder)


@pytest.fixture(scope="module")
def linear():
    case = linear_case(count=150)
    return case, case.audit(eps=[0.006, 0.02], effort="quick")


def test_a_true_audit_is_confirmed_with_what_was_not_checked(cli, audited, ecoc_run):
    status, printed, _ = cli("verify", audited.folder)
    assert (status, "Confirmed" in printed) == (0, True)
    assert "a stronger attack" in printed.partition("Not checked")[2]
    status, printed, _ = cli("verify", audited.folder, "--model", ecoc_run)
    assert (status, "weights are not those" in printed) == (3, True)


@pytest.mark.parametrize("name", EDITS | NEW_EDITS)
def test_an_edited_field_fails_verify_and_compare_by_name(name, cli, audited, tmp_path, cnn_run):
    folder = shutil.copytree(audited.folder, tmp_path / "edited")
    edit_summary(folder, (EDITS | NEW_EDITS)[name])
    assert seawall.load_audit(folder).summary() == audited.summary()
    status, printed, _ = cli("verify", folder, "--model", cnn_run)
    assert (status, name in printed.partition("Not confirmed")[2].partition("Not checked")[0]) == (3, True)
    status, _, error = cli("compare", audited.folder, folder)
    assert (status, name in error.partition("edited.")[2]) == (2, True)


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_field_of_version_1_fails_too(name, tmp_path):
    edit_summary(shutil.copytree(VERSION_1 / "curve", tmp_path / "old"), EDITS[name])
    found = seawall.verify(seawall.load_audit(tmp_path / "old"), linear_case(3, 24, (1, 4, 4)).model)
    assert name in found.problems[0]


@pytest.mark.parametrize("name", ["cut-short", "paper"])
def test_version_1_cannot_be_edited_into_a_reliable_audit(name, tmp_path):
    edit_summary(shutil.copytree(VERSION_1 / name, tmp_path / "old"), lambda fields: fields.update(reliable=True))
    assert "reliable" in seawall.load_audit(tmp_path / "old").contradictions[0]


def drop_all(tensors):
    tensors.update({name: values[:0] for name, values in tensors.items() if name.startswith("examples.")})


@pytest.mark.parametrize(
    ("version", "change"),
    [
        (2, drop_all),
        (2, lambda tensors: tensors["examples.perturbations"].zero_()),
        (2, lambda tensors: tensors["examples.perturbations"][0].neg_()),
        (2, lambda tensors: tensors["examples.perturbations"][0].fill_(torch.nan)),
        (1, lambda tensors: tensors["adversarial"].copy_(tensors["original"])),
        (1, lambda tensors: tensors["adversarial"].copy_(1 - tensors["adversarial"])),
        (1, lambda tensors: tensors["robust"].fill_(True)),
    ],
)
def test_dropped_or_altered_counterexamples_fail_verify_and_compare(version, change, cli, audited, cnn, tmp_path):
    source = audited.folder if version == 2 else VERSION_1 / "curve"
    model = cnn.model if version == 2 else linear_case(3, 24, (1, 4, 4)).model
    edit_tensors(shutil.copytree(source, tmp_path / "edited"), change)
    assert "examples.safetensors" in seawall.verify(seawall.load_audit(tmp_path / "edited"), model).problems[0]
    assert cli("compare", source, tmp_path / "edited")[0] == 2


def test_the_fresh_attack_fails_a_figure_more_than_two_points_and_two_images_too_high(linear, tmp_path):
    case, result = linear
    easy = (result.broken_at == 0.006).nonzero()[:, 0]
    for count, problems in (3, 0), (4, 2):
        forged = forge(result, tmp_path / str(count), evidence=without_examples(result, easy[:count]))
        found = seawall.verify(forged, case.model)
        assert len(found.problems) == problems
        assert found.after_fresh_attack[-1] == pytest.approx(result.robust_accuracy)
    few = Case(case.model, case.x[easy[:10]], case.y[easy[:10]]).audit(effort="quick")
    for count, problems in (2, 0), (3, 1):
        forged = forge(few, tmp_path / f"few-{count}", evidence=without_examples(few, torch.arange(count)))
        assert len(seawall.verify(forged, case.model).problems) == problems


def test_the_fresh_attack_covers_the_smaller_radii(linear, tmp_path):
    case, result = linear
    large = case.audit(eps=0.02, effort="quick").evidence.examples
    (problem,) = seawall.verify(
        forge(result, tmp_path, evidence=replace(result.evidence, examples=large)), case.model
    ).problems
    assert "fresh attack lowers robust_accuracy at eps 0.006" in problem


def test_forged_breaks_and_forged_clean_answers_fail(linear, tmp_path):
    case, result = linear
    evidence, examples = result.evidence, result.evidence.examples
    forgeries = {
        "are classified correctly": replace(
            evidence, examples=replace(examples, perturbations=-examples.perturbations)
        ),
        "outside the threat": replace(evidence, examples=replace(examples, perturbations=9 * examples.perturbations)),
        "clean images another class": replace(evidence, clean_predictions=evidence.labels),
    }
    for words, forged in forgeries.items():
        assert words in seawall.verify(forge(result, tmp_path / words, evidence=forged), case.model).problems[0]


def test_a_collapse_cannot_be_hidden(tmp_path):
    case = linear_case(count=30)
    case.model[1].bias.data[0] += 1000
    result = case.audit(effort="quick")
    assert seawall.verify(result, case.model).problems == []
    forged = forge(result, tmp_path, checks=[replace(check, status="passed") for check in result.checks])
    assert forged.reliable
    assert checks.NOT_COLLAPSED in seawall.verify(forged, case.model).problems[0]


@pytest.mark.parametrize("labels_alone", [False, True])
def test_an_answer_within_rounding_of_a_tie_stands(labels_alone, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2, bias=False))
    model[1].weight.data = torch.eye(2, 16)
    x = torch.full((3, 1, 4, 4), 0.5)
    x[:, 0, 0, 0] = torch.tensor([0.5, 0.51, 0.9])

    def device(error):
        def finish(scores):
            scores = scores + torch.tensor([0, error])
            return nn.functional.one_hot(scores.argmax(1), 2).float() if labels_alone else scores

        return Wrapped(model, after=finish)

    result = Case(model, x, torch.zeros(3, dtype=torch.long)).audit(device(2e-7), eps=0.02, effort="quick")
    on_the_boundary = torch.zeros(1, 1, 4, 4)
    on_the_boundary[0, 0, 0, 0] = 0.5 - x[1, 0, 0, 0]
    examples = Examples(torch.tensor([1]), on_the_boundary, torch.tensor([1]), torch.tensor([False]))
    result = replace(result, evidence=replace(result.evidence, examples=examples))
    found = seawall.verify(result, device(-2e-7))
    assert (found.problems, found.robust_accuracy) == ([], 1 / 3)
    assert any("2 answers are within rounding" in note for note in found.notes)
    assert len(seawall.verify(result, device(-2e-3)).problems) == 2


def test_an_audit_with_tf32_verifies_and_is_reused_on_a_device_without_it(tmp_path, request):
    def convolution_input(pixels):
        """A GPU's rounding, made coarser so that it changes answers on a small model."""
        if torch.backends.cudnn.conv.fp32_precision != "tf32":
            return pixels
        return pixels + (pixels.to(torch.float8_e4m3fn).float() - pixels).detach()

    case = linear_case(count=200)
    model = Wrapped(case.model, before=convolution_input)
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "tf32"
    assert not torch.equal(model(case.x).argmax(1), case.model(case.x).argmax(1))
    result = case.audit(model, effort="quick", out=tmp_path / "audit")
    assert seawall.verify(result, model).problems == []
    convolutions.fp32_precision = "ieee"
    found = seawall.verify(result, model)
    assert (found.problems, found.counterexamples) == ([], result.broken.sum())
    assert case.audit(model, effort="quick", out=tmp_path / "audit").summary() == result.summary()


def test_a_randomised_model_is_verified_by_fresh_draws(tmp_path):
    case = linear_case(count=40)
    model = Wrapped(case.model, after=with_noise)
    result = case.audit(model, eps=[0.006, 0.02], effort="quick", out=tmp_path / "true")
    found = seawall.verify(seawall.load_audit(tmp_path / "true"), model, (case.x, case.y))
    assert found.problems == []
    assert 0 < abs(found.robust_accuracy - result.robust_accuracy) < 0.02

    evidence = result.evidence
    unattacked = replace(evidence, draws=evidence.draws[:, :1].repeat(1, 3, 1))
    assert "New draws" in seawall.verify(forge(result, tmp_path / "a", evidence=unattacked), model).problems[0]
    unattacked = replace(
        unattacked, examples=replace(evidence.examples, perturbations=0 * evidence.examples.perturbations)
    )
    assert "fresh attack" in seawall.verify(forge(result, tmp_path / "b", evidence=unattacked), model).problems[0]


def test_one_draw_for_a_whole_call_raises_no_false_alarm():
    case = linear_case(count=12)
    model = Wrapped(case.model, before=lambda pixels: pixels.flip(3) if torch.rand(()) < 0.25 else pixels)
    assert seawall.verify(case.audit(model, effort="quick"), model).problems == []


def test_an_audit_that_was_cut_short_verifies_and_is_labelled(cli, audited, cnn_run, tmp_path):
    options = "--data", "sample", "--n", 30, "--eps", 0.1, "--minutes", 1e-7
    assert cli("audit", cnn_run, *options, "--out", tmp_path / "hasty")[0] == 0
    status, printed, _ = cli("verify", tmp_path / "hasty")
    assert (status, "Confirmed, and cut short" in printed, "fresh attack lowers" in printed) == (0, True, True)
    status, printed, _ = cli("compare", audited.folder, tmp_path / "hasty", "--out", tmp_path / "table")
    assert (status, printed.count("cut short")) == (0, 3)
    assert "cut short" in (tmp_path / "table/models.csv").read_text()


def test_a_papers_weak_protocol_verifies_as_not_reliable():
    case = linear_case(count=40)
    model = Wrapped(case.model, after=lambda scores: (1e4 * scores).softmax(1).log().clamp(min=-50))
    found = seawall.verify(case.audit(model, eps=0.02, protocol="sodef-paper"), model)
    assert found.problems == []
    assert ("not reliable" in found.notes[0], "fresh attack lowers" in found.notes[-1]) == (True, True)


def test_the_model_is_called_as_the_audit_called_it(tmp_path):
    case = linear_case(classes=1, count=20, shape=(3, 6, 6))
    data = case.x.permute(0, 2, 3, 1).contiguous(), case.y

    def model(pixels):
        assert pixels.shape[1:] == (6, 6, 3)
        sizes.add(len(pixels))
        score = case.model(pixels.permute(0, 3, 1, 2) * 0.25 + 0.5)
        return {"other": -score, "main": 1 / (1 + (-score).exp())}

    sizes = set()
    options = {"mean": 0.5, "std": 0.25, "output": "main", "scores": "probabilities", "batch_size": 7}
    result = seawall.audit(model, data, 0.02, effort="quick", out=tmp_path / "audit", **options)
    sizes.clear()
    found = seawall.verify(seawall.load_audit(tmp_path / "audit"), model, data)
    assert (found.problems, found.robust_accuracy, max(sizes) <= 7) == ([], result.robust_accuracy, True)
    assert found.counterexamples > 0


@pytest.mark.parametrize("folder", sorted(VERSION_1.iterdir()), ids=lambda path: path.name)
def test_version_1_verifies(folder):
    endings = {"randomised": with_noise, "one-probability": lambda score: 1 / (1 + (-score).exp())}
    case = linear_case(1 if folder.name == "one-probability" else 3, 24, (1, 4, 4))
    found = seawall.verify(seawall.load_audit(folder), Wrapped(case.model, after=endings.get(folder.name)))
    assert found.problems == []
    label = {"cut-short": "cut short", "paper": "not reliable", "randomised": "unlucky draw"}.get(folder.name, "")
    assert label in " ".join(found.notes)


@pytest.mark.parametrize("name", ["model", "locations"])
def test_no_name_in_a_stored_file_runs_code(name, cli, audited, tmp_path):
    (tmp_path / "trap.py").write_text("from pathlib import Path\nPath(__file__).with_name('sprung').touch()\n")
    (tmp_path / "trap.pt2").touch()
    values = {
        "model": f"{tmp_path}/trap.py:build",
        "locations": replace(audited.provenance.locations, model="../trap.pt2"),
    }
    forge(audited, tmp_path / "audit", provenance=replace(audited.provenance, **{name: values[name]}))
    status, _, error = cli("verify", tmp_path / "audit")
    assert (status, "can run code" in error, (tmp_path / "sprung").exists()) == (2, True, False)
