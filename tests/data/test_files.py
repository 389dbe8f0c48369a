"""Images as users really store them."""

import io
import json
import shutil
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from conftest import write_photos
from PIL import Image

import seawall
from seawall.data.decoding import read_images
from seawall.data.sources import load_test, load_training
from seawall.runtime import spool

TINY = {"epochs": 2, "settings": {"network": "cnn", "width": 0.2}, "progress": False}
PICTURE = np.kron(np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]]), np.ones((16, 24, 1)))


def picture():
    return Image.fromarray(PICTURE.astype(np.uint8))


def sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90, expand=True).save(path, quality=100, subsampling=0, exif=exif)


def with_alpha(path):
    pixels = np.dstack([PICTURE, np.full((32, 48), 255)])
    pixels[16:, 24:] = 9, 9, 9, 0
    Image.fromarray(pixels.astype(np.uint8)).save(path)


FORMS = {
    "café photo.JPG": lambda path: picture().save(path, quality=100, subsampling=0),
    "cmyk.jpg": lambda path: picture().convert("CMYK").save(path, quality=100),
    "sideways.jpg": sideways,
    "alpha.png": with_alpha,
    "palette.png": lambda path: picture().convert("P").save(path),
    "large.jpg": lambda path: picture().resize((480, 320), Image.NEAREST).save(path, quality=100),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_image_is_read_as_a_viewer_shows_it(name, tmp_path):
    FORMS[name](tmp_path / name)
    pixels = read_images([tmp_path / name], (3, 32, 48))[0].permute(1, 2, 0).numpy()
    assert np.abs(pixels - PICTURE)[8::16, 12::24].max() <= 3


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(suffix, tmp_path):
    Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)).save(tmp_path / f"deep.{suffix}")
    assert read_images([tmp_path / f"deep.{suffix}"], (1, 1, 3)).flatten().tolist() == [0, 100, 255]


def test_stray_files_are_ignored(photos):
    before = load_test(photos)
    for stray in (
        ".DS_Store",
        "cat/Thumbs.db",
        "cat/._0.png",
        "__MACOSX/cat/0.png",
        ".cache/0.png",
        "notes.txt",
        "list.parquet",
    ):
        (photos / stray).parent.mkdir(parents=True, exist_ok=True)
        (photos / stray).write_bytes(b"junk")
    assert load_test(photos).digest() == before.digest()


def test_a_truncated_image_is_named_before_training(photos, tmp_path):
    (photos / "dog/3.png").write_bytes((photos / "dog/3.png").read_bytes()[:200])
    with pytest.raises(seawall.InputError, match=r"dog/3\.png"):
        seawall.train("simple", photos, tmp_path / "run", **TINY)
    assert not list(tmp_path.glob("run*"))


def test_a_folder_without_splits_is_audited_on_what_its_run_held_out(photos, tmp_path):
    model = seawall.train("simple", photos, tmp_path / "run", **TINY)
    first = seawall.audit(model, photos, 0, progress=False)
    assert first.labels.bincount().tolist() == [2, 8, 4]
    assert first.class_names == ["bird", "cat", "dog"]

    (photos / "cat/0.png").rename(photos / "cat/renamed.png")
    Image.new("RGB", (16, 16), "grey").save(photos / "cat/new.png")
    later = seawall.audit(seawall.load(tmp_path / "run"), photos, 0, progress=False)
    assert later.images == first.images + 1
    rival = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 3))
    assert torch.equal(seawall.audit(rival, photos, 0, split_of=tmp_path / "run").original, later.original)


def test_test_folders_with_some_of_the_classes_are_mapped_by_name_or_refused(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_photos(tmp_path / split, seed=seed)
    shutil.rmtree(tmp_path / "test/bird")
    assert [len(part) for part in load_training(tmp_path)] == [70, 70]
    model = seawall.train("simple", tmp_path, **TINY)
    assert seawall.audit(model, tmp_path, 0).labels.unique().tolist() == [1, 2]
    with pytest.raises(seawall.InputError, match="cannot be matched"):
        seawall.audit(lambda x: model(x), tmp_path, 0)
    (tmp_path / "test/dog").rename(tmp_path / "test/dogs")
    with pytest.raises(seawall.InputError, match="Did you mean 'dog'"):
        seawall.audit(model, tmp_path, 0)


def test_a_class_called_train_is_not_taken_for_a_split(tmp_path):
    for name in "bus", "train":
        write_photos(tmp_path / name, {"day": 2, "night": 2})
    with pytest.raises(seawall.InputError, match="could be a split, or a class like bus"):
        load_training(tmp_path)


def test_numbers_as_names_are_never_taken_for_places(tmp_path):
    model = seawall.train("simple", write_photos(tmp_path / "a", dict.fromkeys("123", 5)), **TINY)
    with pytest.raises(seawall.InputError, match="Unknown class '0'"):
        seawall.audit(model, write_photos(tmp_path / "b", dict.fromkeys("01", 2)), 0)


def test_other_validation_images_make_another_run(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_photos(tmp_path / "set" / split, seed=seed)
    seawall.train("simple", tmp_path / "set", tmp_path / "run", **TINY)
    (tmp_path / "set/val/cat/0.png").unlink()
    with pytest.raises(seawall.InputError, match="validation images"):
        seawall.train("simple", tmp_path / "set", tmp_path / "run", **TINY)


def test_the_working_directory_is_never_replaced(photos, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(seawall.InputError, match="Name a new folder inside it"):
        seawall.train("simple", photos, ".", **TINY)


def write_parquet(path, images, named=True):
    def encoded(pixels):
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    labels = images.labels.tolist() if named else [images.names[label] for label in images.labels]
    features = {"img": {"_type": "Image"}, "kind": {"_type": "ClassLabel", "names": images.names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if named else None
    columns = {"img": list(map(encoded, images.pixels)), "kind" if named else "label": labels}
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)


@pytest.mark.parametrize("in_memory", [2**29, 5000])
def test_every_source_gives_the_same_images_in_memory_or_from_disk(photos, tmp_path, in_memory, monkeypatch):
    images = load_test(photos)
    monkeypatch.setenv("SEAWALL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", in_memory)
    monkeypatch.setattr(spool, "CHUNK_BYTES", 4000)
    write_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet", images.subset(slice(5)))
    for shard, rows in enumerate((slice(30), slice(30, None))):
        write_parquet(tmp_path / f"hub/data/test-0000{shard}-of-00002.parquet", images.subset(rows))
    write_parquet(tmp_path / "words.parquet", images, named=False)
    arrays = {"y": images.labels.numpy(), "classes": images.names}
    np.savez_compressed(tmp_path / "last.npz", x=images.pixels.permute(0, 2, 3, 1).numpy(), **arrays)
    np.savez(tmp_path / "columns.npz", x=np.asfortranarray(images.pixels.numpy()), **arrays)
    for source in photos, "hub", "words.parquet", "last.npz", "columns.npz":
        loaded = load_test(tmp_path / source)
        assert (loaded.digest(), loaded.names) == (images.digest(), images.names)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images.pixels, images.labels), 8)
    assert load_test(loader).digest() == images.digest()
    assert (tmp_path / "cache").exists() == (in_memory == 5000)
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.parametrize("name", ["set.parquet", "set.npz"])
def test_a_web_page_in_place_of_data_is_named(name, tmp_path):
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(seawall.InputError, match=f"{name} is not a whole"):
        load_test(tmp_path / name)


def test_input_past_a_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge/a").mkdir(parents=True)
    (tmp_path / "huge/a/0.pgm").write_bytes(b"P5 13000 13000 255\n")
    with pytest.raises(seawall.InputError, match="limit of 150,000,000 pixels"):
        load_test(tmp_path / "huge")
    np.savez(tmp_path / "huge.npz", y=[0])
    with zipfile.ZipFile(tmp_path / "huge.npz", "a") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**10, 32, 32)})
    with pytest.raises(seawall.InputError, match="limit of 1,000,000,000,000 values"):
        load_test(tmp_path / "huge.npz")
    with pytest.raises(seawall.InputError, match="limit is 100,000 classes"):
        load_test((torch.zeros(1, 1, 4, 4), [10**9]))
