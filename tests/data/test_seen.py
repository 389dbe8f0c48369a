"""An audit of a folder without splits never takes in the run's training images unawares."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import write_photos
from PIL import Image

import seawall
from seawall.data.images import ImageSet
from seawall.data.seen import SeenImages
from seawall.data.sources import load_test, load_training
from seawall.runtime import storage
from seawall.runtime.seeds import stream


def seen_by_a_run(folder):
    return SeenImages.of(load_training(folder))


def save_again(files, keep=False, size=None):
    for file in list(files):
        with Image.open(file) as image:
            image.resize(size or image.size).save(file.with_suffix(".jpg"))
        if not keep:
            file.unlink()


@pytest.fixture
def clothes(tmp_path):
    images = load_test("sample").sample(300, seed=0)
    for index, (pixels, label) in enumerate(zip(images.pixels, images.labels.tolist(), strict=True)):
        (tmp_path / f"clothes/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[0].numpy()).save(tmp_path / f"clothes/{label}/{index}.png")
    return tmp_path / "clothes"


def test_a_folder_saved_again_as_jpeg_is_refused_by_its_run(photos, tmp_path):
    settings = {"network": "cnn", "width": 0.2}
    seawall.train("simple", photos, tmp_path / "run", epochs=1, settings=settings, progress=False)
    save_again(photos.rglob("*.png"))
    with pytest.raises(seawall.InputError, match="copies of the run's training images"):
        seawall.audit(seawall.load(tmp_path / "run"), photos, 0)


@pytest.mark.parametrize(
    ("pattern", "options"), [("*/*", {}), ("[0-3]/*", {}), ("*/*", {"keep": True}), ("*/*", {"size": (56, 56)})]
)
def test_copies_are_found_in_part_of_a_set_beside_their_originals_or_resized(clothes, pattern, options):
    seen = seen_by_a_run(clothes)
    save_again(clothes.glob(pattern), **options)
    with pytest.raises(seawall.InputError, match="copies of the run's training images"):
        load_test(clothes, (1, 28, 28), seen)


def test_one_training_file_saved_again_is_left_out(photos):
    seen = seen_by_a_run(photos)
    held_out, files = load_test(photos, seen=seen), sorted(photos.glob("bird/*"))
    save_again([files[int(seen.among(load_test(photos)).nonzero()[0])]])
    assert load_test(photos, seen=seen).digest() == held_out.digest()


def test_removing_and_adding_files_keeps_the_held_out_ones(photos, tmp_path):
    seen = seen_by_a_run(photos)
    held_out = load_test(photos, seen=seen)
    shutil.rmtree(photos / "dog")
    shutil.move(write_photos(tmp_path / "more", seed=1) / "cat", photos / "cat/more")
    assert len(load_test(photos, seen=seen)) == int((held_out.labels != 2).sum()) + 40


def test_other_images_of_the_same_kind_are_all_audited(clothes, photos, tmp_path):
    assert len(load_test(write_photos(tmp_path / "other", seed=1), seen=seen_by_a_run(photos))) == 70
    for count in 30, 5000:
        seen = SeenImages.of([load_training("sample")[0].sample(count, seed=0)])
        assert len(load_test(clothes, seen=seen)) == 300


def test_a_version_1_file_still_gives_the_split_and_warns_where_it_cannot(photos, tmp_path, capsys):
    note = '{"format": "seawall-seen", "version": 1}'
    storage.write_tensors(tmp_path / "seen", {"fingerprints": seen_by_a_run(photos).fingerprints}, note)
    seen = SeenImages.read(tmp_path / "seen")
    assert len(load_test(photos, seen=seen)) == 14
    assert capsys.readouterr().err == ""
    save_again(photos.rglob("*.png"))
    load_test(photos, seen=seen)
    assert "this audit includes training images" in capsys.readouterr().err


def test_a_backbone_from_a_released_run_adds_its_images(photos):
    path = Path(__file__).parents[1] / "stored/0.1.0/sodef/run/seen.safetensors"
    seen = seen_by_a_run(photos).including(SeenImages.read(path))
    assert torch.equal(seen.fingerprints[56:], storage.read_tensors(path)[0]["fingerprints"])
    save_again(photos.rglob("*.png"))
    with pytest.raises(seawall.InputError, match="copies of the run's training images"):
        load_test(photos, seen=seen)


def test_a_file_without_fingerprints_is_named(tmp_path):
    storage.write_tensors(tmp_path / "seen", {"other": torch.ones(1)}, '{"format": "seawall-seen", "version": 1}')
    with pytest.raises(seawall.InputError, match="seen is damaged"):
        SeenImages.read(tmp_path / "seen")


@pytest.mark.parametrize("share", [0.02, 0.1, 0.2, 0.5])
def test_the_split_is_the_one_that_released_runs_made(share):
    labels = (torch.rand(3000, generator=stream(0)) ** 4 * 400).long()
    order, expected = torch.randperm(3000, generator=stream(3000)), torch.zeros(3000, dtype=torch.bool)
    for label in labels.unique():
        rows = order[labels[order] == label]
        expected[rows[: min(max(1, round(share * len(rows))), len(rows) - 1)]] = True
    _, held = ImageSet(torch.arange(3000.0).view(-1, 1, 1, 1), labels).split(share)
    assert held.pixels.flatten().tolist() == expected.nonzero().flatten().tolist()
