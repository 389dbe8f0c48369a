"""A folder's splits and classes are the ones that its owner means, or it is refused."""

import unicodedata

import pytest
from conftest import write_photos

import seawall
from seawall.data import folders, limits
from seawall.data.sources import load_test, load_training


def lay_out(root, *names):
    """The folders have 4, 6, 8... images, which tells them apart."""
    for seed, name in enumerate(names):
        write_photos(root / name, {"cat": 2 + seed, "dog": 2 + seed}, seed)
    return root


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred"),
        ("Train images", "Test images"),
        ("train2017", "val2017"),
        ("TrainSet", "TESTSET"),
        ("train", "eval", "val"),
        ("train", "test", "test_blurred"),
        ("train", "test", "val", "eval"),
    ],
)
def test_splits_are_known_by_their_usual_names(names, tmp_path):
    training, _ = load_training(lay_out(tmp_path, *names))
    test = load_test(tmp_path)
    assert training.names == test.names == ("cat", "dog")
    assert len(training) <= 4
    assert len(test) == 6


@pytest.mark.parametrize("names", [("train", "val", "eval"), ("train", "dev", "test")])
def test_an_evaluation_folder_takes_the_place_that_is_free(names, tmp_path):
    assert [len(part) for part in (*load_training(lay_out(tmp_path, *names)), load_test(tmp_path))] == [4, 6, 8]


def test_a_folder_that_is_left_out_is_named(tmp_path, capsys):
    load_training(lay_out(tmp_path, "train", "val", "test", "extra"))
    assert capsys.readouterr().err.count("extra is left out") == 1


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (("train", "training", "test"), "could be the train split"),
        (("train", "val", "final"), "final is not named for a split"),
        (("training_set", "others"), "could be a split, or a class like others"),
        (("a/train", "a/test", "b/train", "b/test"), "one level too deep"),
        (("archive/train", "archive/test"), "one level too deep"),
    ],
)
def test_an_unclear_layout_is_refused_with_the_right_one(names, words, tmp_path):
    with pytest.raises(seawall.InputError, match=f"{words}.*DATA/SPLIT/CLASS"):
        load_training(lay_out(tmp_path, *names))


def test_splits_without_classes_never_become_the_classes(tmp_path):
    with pytest.raises(seawall.InputError, match="have no folders of classes"):
        load_training(write_photos(tmp_path, {"training_set": 9, "test_set": 9}))


def test_classes_may_have_a_splits_word_in_their_names(tmp_path):
    names = "ant", "bee", "bullet train", "cow", "test tube"
    assert load_test(lay_out(tmp_path / "nested", *names)).names == names
    assert load_test(write_photos(tmp_path / "flat", {"bus": 1, "train": 1})).names == ("bus", "train")


def test_two_spellings_of_an_accent_are_one_class(tmp_path):
    write_photos(tmp_path, {"caf\u00e9": 2, "tea": 1})
    if (tmp_path / (twin := unicodedata.normalize("NFD", "caf\u00e9"))).exists():
        pytest.skip("this file system joins them itself")
    images = load_test(write_photos(tmp_path, {twin: 3}))
    assert (images.names, images.labels.bincount().tolist()) == (("caf\u00e9", "tea"), [5, 1])


@pytest.mark.parametrize(
    ("link", "target"), [("cat/up", ".."), ("cat/up", "../.."), ("all", "."), ("cat/more", "../dog"), ("puppy", "dog")]
)
def test_a_link_that_mixes_classes_is_refused(link, target, photos):
    (photos / link).symlink_to(target)
    with pytest.raises(seawall.InputError, match="link"):
        load_test(photos)


def test_links_to_images_elsewhere_are_followed(photos, tmp_path):
    (tmp_path / "chosen").mkdir()
    for name in "bird", "dog":
        (tmp_path / "chosen" / name).symlink_to(photos / name)
    (tmp_path / "link").symlink_to(tmp_path / "chosen")
    assert load_test(tmp_path / "link").labels.bincount().tolist() == [10, 20]


def test_a_broken_link_is_named(photos):
    (photos / "bird/!.png").symlink_to("nowhere")
    with pytest.raises(seawall.InputError, match=r"Cannot read the image .*!\.png"):
        load_test(photos, (3, 16, 16))


@pytest.mark.parametrize("place", [".", "train"])
def test_too_many_class_folders_are_refused_before_any_is_opened(place, tmp_path, monkeypatch):
    write_photos(tmp_path / place)
    monkeypatch.setattr(limits, "MOST_CLASSES", 2)
    monkeypatch.setattr(folders, "_walk", pytest.fail)
    with pytest.raises(seawall.InputError, match="3 classes are too many"):
        load_training(tmp_path)
