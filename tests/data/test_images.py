"""Pixels are what a viewer shows, in whatever form they come."""

import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

import seawall
from seawall.data.classes import with_classes
from seawall.data.decoding import read_images
from seawall.data.images import ImageSet
from seawall.data.sources import load_test, load_training


class Listed(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], 0


def read_row(values, dtype, path):
    Image.fromarray(np.array([values], dtype)).save(path)
    return read_images([path], (1, 1, len(values))).flatten().tolist()


def test_a_float_tiff_runs_from_black_at_0_to_white_at_1(tmp_path):
    assert read_row([0, 0.4, 1], np.float32, tmp_path / "a.tif") == [0, 102, 255]


def test_a_sixteen_bit_pgm_is_scaled(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 65535\n" + np.array([0, 100 * 257, 65535], ">u2").tobytes())
    assert read_images([tmp_path / "a.pgm"], (1, 1, 3)).flatten().tolist() == [0, 100, 255]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0, 200], np.int32), ([0, 200], np.float32), ([-1, 1], np.float32), ([0, np.nan], np.float32)],
)
def test_a_tiff_with_no_clear_white_is_named(values, dtype, tmp_path):
    with pytest.raises(seawall.InputError, match=r"scan\.tif"):
        read_row(values, dtype, tmp_path / "scan.tif")


def with_palette():
    image = Image.new("P", (8, 6), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (with_palette(), [200, 100, 50]),
        (Image.new("RGBA", (8, 6), (200, 100, 50, 255)), [200, 100, 50]),
        (Image.new("RGBA", (8, 6), (9, 9, 9, 0)), [255, 255, 255]),
        (Image.new("CMYK", (8, 6), (0, 255, 255, 0)), [255, 0, 0]),
        (Image.new("LA", (8, 6), (70, 255)), [70]),
        (Image.new("1", (8, 6), 1), [255]),
        (Image.new("I;16", (8, 6), 100 * 257), [100]),
        (Image.new("F", (8, 6), 0.25), [0.25]),
    ],
)
def test_an_open_image_gives_the_colours_that_it_shows(image, colour):
    for data in Listed([image, image]), ([image, image], [0, 0]):
        images = load_test(data)
        assert (images.shape, images.given_as) == ((len(colour), 6, 8), "NCHW")
        assert images.pixels[0, :, 0, 0].tolist() == colour


@pytest.mark.parametrize("shape", [(8, 6, 4), (8, 6, 2), (16, 16, 13)])
def test_an_array_with_other_channels_last_is_refused(shape):
    pixels = np.zeros((2, *shape), np.uint8)
    for data in (pixels, [0, 0]), Listed(pixels):
        with pytest.raises(seawall.InputError, match=f"their {shape[2]} channels last"):
            load_test(data)
    assert load_test((pixels.transpose(0, 3, 1, 2), [0, 0])).shape == (shape[2], *shape[:2])


@pytest.mark.parametrize(("shape", "layout"), [((3, 6, 8), "NCHW"), ((6, 8, 3), "NHWC"), ((6, 8), "NHW")])
def test_the_layout_of_the_users_arrays_is_remembered(shape, layout, tmp_path):
    x, y = torch.rand(20, *shape), torch.arange(20) % 2
    np.savez(tmp_path / "set.npz", x=x, y=y, classes=["a", "b"])
    for data in (x, y), TensorDataset(x, y), DataLoader(TensorDataset(x, y), 8), tmp_path / "set.npz":
        images = load_test(data)
        parts = images.sample(5, seed=0), with_classes(images, ("b", "a")), *load_training(data)
        assert {(part.given_as, part.shape[1:]) for part in parts} == {(layout, (6, 8))}


def test_files_and_named_sets_have_no_layout_of_the_users(photos):
    assert load_test(photos).given_as == load_test("sample").given_as == "NCHW"


def test_a_split_takes_no_pass_for_each_class():
    """A pass over these images for each class takes minutes."""
    images = ImageSet(torch.zeros(500_000, 1, 1, 1, dtype=torch.uint8), torch.arange(500_000) % 100_000)
    started = time.process_time()
    _, held = images.split(0.2)
    assert time.process_time() - started < 10
    assert torch.equal(held.labels.sort().values, torch.arange(100_000))
