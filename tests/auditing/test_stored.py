"""An audit's folder: what it holds, what it gives away, and how it finds its data."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from audit_helpers import NoAttack, edit_summary, edit_tensors
from conftest import write_photos
from oracle import EPS, Case, linear_case
from PIL import Image
from safetensors.torch import load_file

import seawall
from seawall.auditing.locations import without_folders
from seawall.auditing.sharing import shareable
from seawall.auditing.stored import SUMMARY_FORMAT
from seawall.report.terminal import audit_tables

ROOT = Path(__file__).parents[2]
VERSION_1 = Path(__file__).parent / "audits-0.1.0"
RIVAL = "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3))\n"


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    case, folder = linear_case(count=40), tmp_path_factory.mktemp("stored") / "audit"
    return case, case.audit(eps=[0.006, 0.02], effort="quick", out=folder)


@pytest.fixture
def folder(audited, tmp_path):
    return shutil.copytree(audited[1].folder, tmp_path / "audit")


def test_the_figures_load_alone_and_the_images_need_the_data(audited):
    case, result = audited
    loaded = seawall.load_audit(result.folder)
    assert (loaded.summary(), loaded.contradictions) == (result.summary(), [])
    assert torch.equal(loaded.robust, result.robust)
    for read in (lambda: loaded.original), (lambda: loaded.adversarial), (lambda: seawall.verify(loaded, case.model)):
        with pytest.raises(seawall.InputError, match=r"passed in memory.*data="):
            read()
    backwards_in_bytes = (case.x.flip(0) * 255).round().byte(), case.y.flip(0)
    for data in (case.x, case.y), backwards_in_bytes, torch.utils.data.TensorDataset(case.x, case.y):
        assert torch.equal(seawall.load_audit(result.folder, data).adversarial, result.adversarial)


def test_other_data_is_never_taken_for_the_audited(audited):
    case, result = audited
    faint = case.x.clone()
    faint[faint == 0] = 1e-7
    others = {
        "lacks 1 of the 40": (case.x[1:], case.y[1:]),
        "labels are not": (case.x, (case.y + 1) % 5),
        "shape": (case.x[..., :6], case.y),
        "SHA-256": (faint, case.y),
    }
    for words, data in others.items():
        with pytest.raises(seawall.InputError, match=words):
            seawall.load_audit(result.folder, data).original  # noqa: B018
        assert words in seawall.verify(result, case.model, data).problems[0]


def test_copies_of_an_image_may_have_different_labels(tmp_path):
    case = linear_case(count=12)
    case.x[1], case.y[1] = case.x[0], (case.y[0] + 1) % 5
    case.audit(eps=0, out=tmp_path / "audit")
    assert torch.equal(seawall.load_audit(tmp_path / "audit", (case.x, case.y)).original, case.x)


def test_a_finished_folder_gives_a_result_with_its_images_unless_it_was_edited(audited, folder):
    case, result = audited
    assert torch.equal(case.audit(eps=[0.006, 0.02], effort="quick", out=folder).adversarial, result.adversarial)
    edit_summary(folder, lambda fields: fields.update(robust_accuracy=0.99))
    with pytest.raises(seawall.InputError, match=r"edited.*robust_accuracy"):
        case.audit(eps=[0.006, 0.02], effort="quick", out=folder)


def test_another_version_of_the_audit_matters_only_to_reuse(audited, folder, cli, monkeypatch):
    case = audited[0]
    monkeypatch.setattr("seawall.auditing.provenance.audit_version", lambda: "newer")
    with pytest.raises(seawall.InputError, match="version of seawall's audit"):
        case.audit(eps=[0.006, 0.02], effort="quick", out=folder)
    case.audit(eps=0.02, effort="quick", out=folder.parent / "newer")
    assert cli("compare", folder, folder.parent / "newer")[0] == 0
    assert seawall.verify(seawall.load_audit(folder), case.model, (case.x, case.y)).problems == []


def test_the_summary_keeps_every_field_of_version_1(folder):
    old, new = (json.loads((place / "result.json").read_text()) for place in (VERSION_1 / "curve", folder))
    assert (old["version"], new["version"]) == (1, 2)
    assert old.keys() <= new.keys()


def test_the_manual_names_every_field_of_the_summary(folder):
    fields, page = json.loads((folder / "result.json").read_text()), (ROOT / "docs/results.md").read_text()
    names = [*fields, *fields["curve"][0], *fields["stages"][0], *fields["checks"][0]]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_shared_folder_has_no_images_and_no_absolute_paths_and_moves_with_its_project(cli, tmp_path, monkeypatch):
    project = tmp_path / "secret client"
    photos, run = write_photos(project / "photos"), project / "run"
    seawall.train("simple", photos, run, epochs=3, size=(3, 8, 8), settings={"network": "cnn", "width": 0.2})
    (project / "rival.py").write_text(RIVAL)
    torch.save(seawall.load(f"{project}/rival.py:build").state_dict(), project / "rival.pt")
    options = "--data", photos, "--eps", 0.3, "--effort", "quick", "--n", 13, "--seed", 3
    rival = f"{project}/rival.py:build", "--weights", project / "rival.pt", "--split-of", run
    assert cli("audit", run, *options, "--out", project / "a/audit")[0] == 0
    assert cli("audit", *rival, *options, "--out", project / "b/audit")[0] == 0
    assert cli("compare", project / "a/audit", project / "b/audit", "--out", project / "table")[0] == 0
    expected = seawall.audit(seawall.load(run), photos, 0, n=13, seed=3).original
    for file in *project.glob("?/audit/*"), *project.glob("table/*"):
        assert b"secret client" not in file.read_bytes()
        assert tmp_path.name.encode() not in file.read_bytes()
    for values in load_file(project / "a/audit/examples.safetensors").values():
        assert values.ndim < 4 or values.abs().max() <= 0.3 + 1e-6
        assert not any(image.numpy().tobytes() in values.numpy().tobytes() for image in expected)

    moved = project.rename(tmp_path / "moved")
    monkeypatch.chdir(moved / "photos")
    write_photos(moved / "more", {"cat": 3}, seed=1)
    shutil.move(moved / "more/cat/0.png", moved / "photos/cat/added.png")
    assert torch.equal(seawall.load_audit("../b/audit").original, expected)
    assert cli("verify", "../a/audit")[0] == 0
    assert cli("verify", "../b/audit", "--model", "../rival.py:build")[0] == 0

    monkeypatch.chdir(tmp_path)
    (moved / "photos").rename("elsewhere")
    assert cli("compare", "moved/a/audit", "moved/b/audit", "--out", "bare")[0] == 0
    assert cli("compare", "moved/a/audit", "moved/b/audit", "--out", "whole", "--data", "elsewhere")[0] == 0
    assert 'alt="Image' in Path("whole/report.html").read_text() == (moved / "table/report.html").read_text()
    assert 'alt="Image' not in Path("bare/report.html").read_text()
    status, _, error = cli("verify", "moved/a/audit")
    assert (status, "--data" in error) == (2, True)
    assert cli("verify", "moved/a/audit", "--data", "elsewhere")[0] == 0
    for file in Path("elsewhere/cat").iterdir():
        Image.open(file).rotate(90).save(file)
    assert cli("verify", "moved/a/audit", "--data", "elsewhere")[0] == 3


def test_a_path_stays_inside_the_project_and_never_spells_out_the_home_folder(tmp_path, monkeypatch):
    home, model = tmp_path / "alice", torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    monkeypatch.setenv("HOME", str(home))
    write_photos(home / "photos", {"a": 2, "b": 2, "c": 2})
    (tmp_path / "project").mkdir()
    (tmp_path / "project/data").symlink_to(home)
    (tmp_path / "link").symlink_to(tmp_path / "project")
    for number, (data, stored) in enumerate(
        {home / "photos": "~/photos", "link/data/photos": "../data/photos"}.items()
    ):
        model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(16), model) if number == 0 else model
        result = seawall.audit(model, tmp_path / data, 0, out=tmp_path / f"link/audit-{number}")
        assert torch.equal(seawall.load_audit(result.folder).original, result.original)
        assert result.provenance.locations.data == stored


def test_a_quoted_exception_loses_its_folders(audited, tmp_path):
    def broken(model, images, labels, eps):
        raise ValueError(f"cannot read {tmp_path}/cache/table.bin")

    audited[0].audit(effort="quick", attacks=[broken], out=tmp_path / "audit")
    assert any("cannot read table.bin" in finding for finding in seawall.load_audit(tmp_path / "audit").findings)
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "audit").iterdir())


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("No file: '/home/al ice/a.pt'", "No file: 'a.pt'"),
        (r"at C:\Users\alice\a.py:3 and file:///srv/x/b.py", "at a.py:3 and b.py"),
        ("path=/srv/x/b (8/255, and/or runs/a/b, https://example.org/a/b)", None),
    ],
)
def test_only_absolute_paths_are_shortened(text, kept):
    assert without_folders(text) == (kept or text.replace("/srv/x/", ""))


@pytest.mark.parametrize("version", [1, 2])
def test_a_missing_empty_or_mistyped_field_gets_one_clear_message(version, folder, tmp_path):
    folder = folder if version == 2 else shutil.copytree(VERSION_1 / "curve", tmp_path / "old")
    whole = json.loads((folder / "result.json").read_text())
    variants = [
        (name, {key: whole[key] for key in whole.keys() - {name}})
        for name in SUMMARY_FORMAT.read(folder / "result.json")
    ]
    variants += [(name, whole | {name: None}) for name, _ in variants if whole[name] is not None]
    variants += [
        (name, whole | {name: value})
        for name, value in {"curve": [], "class_names": [], "norm": "", "eps": "8"}.items()
    ]
    variants += [("provenance", whole | {"provenance": whole["provenance"] | {"settings": {}}})]
    for name, fields in variants:
        (folder / "result.json").write_text(json.dumps(fields))
        with pytest.raises(seawall.InputError, match=r"result\.json is damaged") as error:
            seawall.load_audit(folder)
        assert name in str(error.value)


def damaged_copies(fields):
    """Each field at any depth removed, null, empty or of another type. Of a list, only the first entry."""
    for key in list(fields) if isinstance(fields, dict) else range(len(fields[:1])):
        parts = [None, "", [], {}, -1, "x"]
        if isinstance(fields[key], dict | list):
            parts += damaged_copies(fields[key])
        for part in parts:
            yield fields | {key: part} if isinstance(fields, dict) else [part, *fields[1:]]
        if isinstance(fields, dict):
            yield {name: value for name, value in fields.items() if name != key}


@pytest.mark.parametrize("version", [1, 2])
def test_no_damaged_field_of_the_record_gives_a_traceback(version, folder, tmp_path):
    def store(fields):
        if version == 1:
            return (folder / "result.json").write_text(json.dumps(fields))
        header = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
        return edit_tensors(folder, lambda tensors: tensors.update(header=header))

    if version == 1:
        folder = shutil.copytree(VERSION_1 / "curve", tmp_path / "old")
        whole = json.loads((folder / "result.json").read_text())
    else:
        whole = json.loads(load_file(folder / "examples.safetensors")["header"].numpy().tobytes())
    refusals = []
    for fields in damaged_copies(whole):
        store(fields)
        try:
            result = seawall.load_audit(folder)
        except seawall.InputError as error:
            refusals.append(str(error))
        else:
            assert result.contradictions or audit_tables(result)
    assert len(refusals) > 200
    assert [message for message in refusals if str(folder) not in message] == []


@pytest.mark.parametrize("version", [1, 2])
def test_tensors_that_do_not_fit_get_one_clear_message(version, audited, tmp_path):
    source = audited[1].folder if version == 2 else VERSION_1 / "curve"
    changes = [lambda tensors: tensors["labels"].fill_(99), lambda tensors: tensors["clean_predictions"].fill_(-2)]
    for name in load_file(source / "examples.safetensors"):
        changes += [
            lambda tensors, name=name: tensors.pop(name),
            lambda tensors, name=name: tensors.update({name: tensors[name][1:]}),
            lambda tensors, name=name: tensors.update({name: tensors[name].short()}),
        ]
    for change in changes:
        edit_tensors(shutil.copytree(source, tmp_path / "audit", dirs_exist_ok=True), change)
        with pytest.raises(seawall.InputError, match=re.escape("examples.safetensors is ")):
            seawall.load_audit(tmp_path / "audit")


@pytest.mark.parametrize(
    "old",
    [*sorted(VERSION_1.iterdir()), *sorted(VERSION_1.parents[1].glob("stored/0.1.0/*/audit"))],
    ids=lambda path: path.name,
)
def test_version_1_opens_whole(old):
    result, stored = seawall.load_audit(old), SUMMARY_FORMAT.read(old / "result.json")
    assert result.contradictions == []
    summary = json.loads(json.dumps(result.summary()))
    for name in stored.keys() - {"curve", "provenance"}:
        assert summary[name] == (pytest.approx(stored[name]) if "interval" in name else stored[name])
    assert [(at.eps, at.robust_accuracy) for at in result.curve] == [
        (at["eps"], at["robust_accuracy"]) for at in stored["curve"]
    ]
    for name, values in load_file(old / "examples.safetensors").items():
        assert torch.equal(getattr(result, name), values), name


@pytest.mark.parametrize("eps", [8 / 255, 0.9 / 255], ids=["8-bit", "float"])
def test_a_stored_linf_perturbation_shows_neither_the_black_pixels_nor_their_brightness(eps, tmp_path):
    case = linear_case(classes=2, count=200, shape=(1, 12, 12))
    case.x[..., :4] = 0
    case.y = case.model(case.x).argmax(1)

    def best_corner(model, images, labels, eps):
        towards_1 = (case.model[1].weight[1] - case.model[1].weight[0]).sign().view(1, 1, 12, 12)
        return (images + eps * towards_1 * (1 - 2 * labels.view(-1, 1, 1, 1))).clamp(0, 1)

    options = {"eps": eps, "protocol": NoAttack(), "attacks": [best_corner]}
    plain, stored = case.audit(**options), case.audit(**options, out=tmp_path / "audit")
    assert len(plain.evidence.examples.perturbations.abs().unique()) > 4
    assert len(load_file(stored.folder / "examples.safetensors")["examples.perturbations"].abs().unique()) == 1
    assert torch.equal(seawall.load_audit(stored.folder, (case.x, case.y)).adversarial, plain.adversarial)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_storing_changes_no_counterexample_and_no_figure(norm, dtype):
    case = linear_case(count=60)
    case.x[30:] = (case.x[30:] * 1.01).clamp(0, 1)
    case = Case(case.model.to(dtype), case.x.to(dtype), case.y)
    result = case.audit(norm=norm, eps=[EPS[norm] * share for share in (0.2, 1, 2)], effort="quick")
    shared, rows = shareable(result), torch.arange(len(result.evidence.examples.image))
    assert shared.summary() == result.summary()
    assert torch.equal(shared.example_images(rows), result.example_images(rows))
    torch.testing.assert_close(shared.evidence.sizes, result.evidence.sizes, atol=3e-7, rtol=0)
