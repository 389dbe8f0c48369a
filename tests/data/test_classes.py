"""Labels stay right, whatever the classes are called."""

import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import seawall
from seawall.data.classes import with_classes
from seawall.data.images import ImageSet
from seawall.data.sources import load_test, load_training

PIXELS = np.zeros((3, 1, 6, 6), np.uint8)


def matched(data_names, model_names):
    images = ImageSet(torch.zeros(len(data_names), 1, 2, 2), torch.arange(len(data_names)), data_names)
    return with_classes(images, model_names).labels.tolist()


def test_classes_that_share_a_name_keep_their_labels(tmp_path):
    splits = {
        f"{part}_{split}": values
        for split in ("train", "val", "test")
        for part, values in [("x", PIXELS), ("y", [0, 1, 2])]
    }
    np.savez(tmp_path / "set.npz", classes=["crane", "owl", "crane"], **splits)
    training, validation = load_training(tmp_path / "set.npz")
    test = with_classes(load_test(tmp_path / "set.npz"), training.names)
    assert validation.labels.tolist() == test.labels.tolist() == [0, 1, 2]


def test_shared_names_are_matched_in_order_or_refused():
    assert matched(("owl", "crane", "crane"), ("crane", "owl", "crane")) == [1, 0, 2]
    assert matched(("caf\u00e9", "cafe\u0301"), ("caf\u00e9", "cafe\u0301")) == [0, 1]
    assert matched(("owl", "2"), ("crane", "owl", "crane")) == [1, 2]
    with pytest.raises(seawall.InputError, match="classes 0, 2 are all named 'crane'"):
        matched(("owl", "crane"), ("crane", "owl", "crane"))


def test_names_in_bytes_are_text(tmp_path):
    np.savez(tmp_path / "set.npz", x=PIXELS, y=[0, 1, 0], classes=[b"a", "\u00e9".encode()])
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(PIXELS), torch.tensor([0, 1, 0]))
    dataset.classes = [b"a", "\u00e9".encode()]
    Image.new("L", (6, 6)).save(file := io.BytesIO(), "png")
    columns = {"image": [file.getvalue()] * 3, "label": [b"a", "\u00e9".encode(), "e\u0301".encode()]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "set.parquet")
    for source in tmp_path / "set.npz", dataset, tmp_path / "set.parquet":
        assert load_test(source).names == ("a", "\u00e9")
    assert load_test(tmp_path / "set.parquet").labels.tolist() == [0, 1, 1]


def test_a_released_run_that_stored_bytes_as_names_still_matches_its_data():
    assert matched(("b", "a"), ("b'a'", "b'b'")) == [1, 0]


def test_too_many_names_are_refused(tmp_path):
    names = list(map(str, range(100_500)))
    np.savez(tmp_path / "set.npz", x=PIXELS, y=[0, 1, 2], classes=names)
    pyarrow.parquet.write_table(pyarrow.table({"image": [b""] * len(names), "label": names}), tmp_path / "set.parquet")
    for name in "set.npz", "set.parquet":
        with pytest.raises(seawall.InputError, match="100,500 classes are too many"):
            load_test(tmp_path / name)
