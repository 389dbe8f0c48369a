"""Data as people have it: a CSV beside the photos, ImageNet's names, and no labels at all."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import seawall
from seawall.data import decoding
from seawall.data.classes import with_classes
from seawall.data.images import ImageSet
from seawall.data.sources import load_test, load_training
from seawall.models.about import About, label

PLAIN = "file,label\na.png,cat\nb.png,dog\nc d.png,cat\n"


@pytest.fixture
def flat(tmp_path):
    (tmp_path / "flat").mkdir()
    for shade, name in enumerate(["a", "b", "c d"]):
        Image.new("RGB", (8, 8), (80 * shade,) * 3).save(tmp_path / f"flat/{name}.png")
    return tmp_path / "flat"


def listed(folder, text, encoding="utf-8"):
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    return folder / "labels.csv"


def model():
    return label(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), About(class_names=("dog", "cat")))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , ").replace("file", "File Name") + ",\n\n",
        PLAIN.partition("\n")[2],
        "sep=,\r\n" + PLAIN,
        PLAIN.replace(".png", "").replace("file", "id"),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace("file,label", "Datei,Klasse") + "./a.png,cat",
        ',Class,notes,image\n0,"cat","big, old",c d.png\n1,dog,,b.png\n2,cat,,a.png\n',
    ],
)
def test_a_csv_as_a_spreadsheet_saves_it_reads_as_a_clean_one(text, flat):
    expected = load_test(listed(flat, PLAIN))
    assert (expected.class_names, expected.labels.tolist()) == (("cat", "dog"), [0, 0, 1])
    for data in listed(flat, text), flat:
        assert (load_test(data).digest(), load_test(data).class_names) == (expected.digest(), expected.class_names)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAIN + "gone.png,cat", "Line 5 .* gone.png"),
        (PLAIN + "a.png,dog", "lists a.png again"),
        (PLAIN.replace("b.png,dog", "b.png,"), "Line 3 .* no label"),
        (PLAIN.replace("dog", "dog, old"), "Line 3 .* more cells"),
        (PLAIN.replace("dog", "dgo"), "Unknown class 'dgo'"),
        ("x,y,z\n1,2,3", "needs a column named file"),
        (PLAIN.replace("d.png,cat", "d.png,Cat"), "'cat' and 'Cat'"),
        ("file,label\n", "lists no images"),
    ],
)
def test_a_fault_in_a_csv_is_named_before_any_image_is_decoded(text, words, flat, monkeypatch):
    monkeypatch.setattr(decoding, "_pixels", lambda *_: pytest.fail("an image was decoded"))
    with pytest.raises(seawall.InputError, match=words):
        seawall.audit(model(), listed(flat, text), 0)


def test_another_encoding_is_refused_by_name(flat):
    with pytest.raises(seawall.InputError, match="CSV UTF-8"):
        load_test(listed(flat, PLAIN.replace("dog", "bébé"), "cp1252"))


def test_a_csv_may_give_splits_numbers_and_paths_from_windows(photos):
    rows = [
        f"{file.parent.name}\\{file.name},{int(file.parent.name == 'cat')}.0,{'test' if file.stem == '0' else 'train'}"
        for file in photos.glob("*/*")
    ]
    table = listed(photos, "\n".join(["path,label,split", *rows]))
    assert (len(load_test(table)), sum(map(len, load_training(table))), load_test(table).class_names) == (
        3,
        67,
        ("0", "1"),
    )


def test_only_the_sample_is_decoded(photos, monkeypatch):
    decoded, decode = [], decoding._pixels
    monkeypatch.setattr(decoding, "_pixels", lambda *given: decoded.append(given) or decode(*given))
    seawall.audit(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), photos, 0, n=5, progress=False)
    assert len(decoded) == 5


def test_photos_with_no_labels_measure_the_models_own_predictions(flat, tmp_path):
    classifier = model()
    result = seawall.audit(classifier, flat, 0.01, out=tmp_path / "audit", progress=False)
    assert result.labels.tolist() == [row.label for row in seawall.predict(classifier, flat)]
    assert "own predictions" in (tmp_path / "audit/report.html").read_text()
    assert "Clean accuracy" not in (tmp_path / "audit/report.html").read_text()
    assert seawall.verify(seawall.load_audit(tmp_path / "audit"), classifier, progress=False).problems == []
    with pytest.raises(seawall.InputError, match="have no labels"):
        seawall.train("simple", flat)


TORCHVISION = tuple(torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"])
IMAGENET = timm.data.ImageNetInfo()
TIMM = tuple(name.partition(",")[0] for name in IMAGENET.label_descriptions())


def numbered(names, known, from_folders=True):
    images = ImageSet(torch.zeros(len(names), 1, 1, 1), torch.arange(len(names)), tuple(names), from_folders)
    return with_classes(images, known).labels.tolist()


@pytest.mark.parametrize("known", [TORCHVISION, TIMM], ids=["torchvision", "timm"])
def test_imagenets_folders_and_names_find_their_classes(known):
    assert numbered(IMAGENET.label_names(), known) == list(range(1000))
    assert numbered(["n02012849", "n03126707"], known) == [134, 517]
    long_names = [*IMAGENET.label_descriptions()]
    assert numbered(long_names, known, from_folders=False) == list(range(1000))
    long_names[517] = "crane2"
    assert numbered(long_names, known, from_folders=False) == list(range(1000))
    assert numbered(["coral_fungus", "tench, Tinca tinca", "Cardigan", "cardigan"], known) == [991, 0, 264, 474]
    swapped = [known[1], known[0], *known[2:]]
    assert numbered(swapped, known, from_folders=False)[:3] == [1, 0, 2]


@pytest.mark.parametrize("name", ["crane", "maillot"])
def test_a_name_of_two_classes_is_never_guessed(name):
    with pytest.raises(seawall.InputError, match=f"all named '{name}'"):
        numbered([name, "tench"], TIMM)


def test_a_test_split_with_hidden_labels_gives_way_to_the_validation_split(tmp_path):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "png")
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    for split, labels in {"validation": [0, 1], "test": [-1] * 3}.items():
        table = pa.table({"image": [{"bytes": picture.getvalue()}] * len(labels), "label": labels})
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(table.replace_schema_metadata(metadata), tmp_path / f"{split}-0.parquet")
    assert load_test(tmp_path).labels.tolist() == [0, 1]
    assert not load_test(tmp_path / "test-0.parquet").labelled
