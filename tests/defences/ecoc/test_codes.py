import itertools

import numpy as np
import pytest
import torch
from torch import nn

import seawall
from seawall.defences.ecoc import code_search
from seawall.defences.ecoc.code_search import PAPER_THRESHOLDS, search_code
from seawall.defences.ecoc.codes import Distances, distances, format_code, read_code
from seawall.defences.ecoc.model import ECOC


def by_hand(code):
    def apart(vectors):
        return [int((a != b).sum()) for a, b in itertools.combinations(vectors, 2)]

    return min(apart(code)), min(apart(code.T)), len(code) - max(apart(code.T))


@pytest.mark.parametrize(("bits", "wanted"), [(16, (8, 3, 3)), (32, (17, 2, 2)), (64, (35, 2, 2))])
def test_the_designer_reaches_its_distances(bits, wanted):
    code = seawall.design_code(classes=10, bits=bits)
    assert by_hand(code) == distances(code)
    assert all(have >= need for have, need in zip(by_hand(code), wanted, strict=True))


@pytest.mark.parametrize(
    ("classes", "bits"), [(2, 1), (2, 16), (3, 16), (4, 32), (7, 3), (100, 32), (1000, 10), (1000, 32)]
)
def test_any_size_gives_distinct_rows_and_no_constant_column(classes, bits):
    code = seawall.design_code(classes, bits)
    assert code.shape == (classes, bits)
    assert set(code.unique().tolist()) == {-1, 1}
    assert len(code.unique(dim=0)) == classes
    assert (code.sum(0).abs() < classes).all()
    assert (code * code[0]).unique(dim=1).shape[1] == min(bits, 2 ** (classes - 1) - 1)


def test_a_code_corrects_every_pattern_of_as_many_flips_as_it_promises():
    code = seawall.design_code(10, 16)
    model, promised = ECOC([nn.Identity()], code), distances(code).correctable

    def always_corrects(flips):
        patterns = torch.tensor(list(itertools.combinations(range(16), flips)))
        signs = torch.ones(len(patterns), 16).scatter(1, patterns, -1)
        return all((model(word * signs).argmax(1) == label).all() for label, word in enumerate(code))

    assert promised == 3
    assert all(map(always_corrects, range(1, promised + 1)))
    assert not always_corrects(promised + 1)


@pytest.mark.parametrize("bits", PAPER_THRESHOLDS)
def test_the_papers_search_meets_the_papers_thresholds(bits):
    assert all(have >= need for have, need in zip(by_hand(search_code(10, bits)), PAPER_THRESHOLDS[bits], strict=True))


@pytest.mark.parametrize(
    ("wanted", "message"), [((9, 1, 1), "Plotkin"), ((4, 6, 6), "add up"), ((8, 5, 5), "found no 10 x 16 code")]
)
def test_thresholds_that_cannot_be_met_get_a_clear_error(wanted, message):
    with pytest.raises(seawall.InputError, match=message):
        search_code(10, 16, Distances(*wanted), seconds=0.2)


def test_a_runs_code_does_not_depend_on_the_clock(monkeypatch):
    expected = search_code(10, 32)
    monkeypatch.setattr(code_search.time, "monotonic", itertools.count(step=1000).__next__)
    assert torch.equal(search_code(10, 32), expected)
    monkeypatch.setattr(code_search, "MOST_ROUNDS", 5)
    with pytest.raises(seawall.InputError, match="in 5 rounds"):
        search_code(10, 32)


@pytest.mark.parametrize(("classes", "bits"), [(1, 8), (10, 3), (10, 0), (10**6, 32), (10, 10**6), (10.5, 8)])
def test_impossible_sizes_are_refused(classes, bits):
    with pytest.raises(seawall.InputError):
        seawall.design_code(classes, bits)


CODE = torch.tensor([[1.0, 1, -1], [1, -1, 1], [-1, 1, 1]])
SAVED = {
    "ours": format_code(CODE).encode(),
    "zeros and ones": b"1 1 0\n1 0 1\n0 1 1",
    "spreadsheet": '\ufeff"1";1;-1;\r\n1;-1;1;\r\n-1;1;1;\r\n;;;\r\n'.encode(),
    "typeset": "+1\t+1\t\N{MINUS SIGN}1\n\n1.0, -1.0, 1.0\n-1e0 1 1\n".encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_matrix_is_read_as_users_save_it(form, tmp_path):
    (tmp_path / "code.csv").write_bytes(SAVED[form])
    assert torch.equal(read_code(tmp_path / "code.csv"), CODE)


def test_a_matrix_is_read_from_numpy(tmp_path):
    np.save(tmp_path / "code.npy", CODE.numpy() > 0)
    assert torch.equal(read_code(tmp_path / "code.npy"), CODE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,1\n1,-1", "Column 1 of the code is constant"),
        ("1,-1\n1,-1\n-1,1", "Two rows"),
        ("1,0\n-1,1", "holds -1 and"),
        ("a,b\n1,-1", "line 1"),
        ("1,-1\n1", "line 2 has 1 entries"),
        ("1,,1\n1,-1,-1", "line 1 has 2 entries.*a cell is empty"),
        ("\n1,1,-1\n1,-1\n-1,1", "line 2 has 3 entries.*extra"),
        ("", "is empty"),
    ],
)
def test_a_faulty_matrix_is_refused_with_its_fault(text, message, tmp_path):
    (tmp_path / "code.csv").write_text(text)
    with pytest.raises(seawall.InputError, match=message):
        read_code(tmp_path / "code.csv")
