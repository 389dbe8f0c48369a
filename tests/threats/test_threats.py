"""Projections are feasible, idempotent and nearest."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import best_change

import seawall
from seawall.threats.catalogue import make_threat

NORMS = ["linf", "l2", "l1", "l0"]
many = settings(max_examples=200)


@st.composite
def situations(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = (4, *draw(st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))))
    origin = torch.randint(-60, 316, shape, generator=generator).clamp(0, 255) / 255
    point = origin + 10.0 ** draw(st.integers(-4, 2)) * torch.randn(shape, generator=generator)
    norm = draw(st.sampled_from(NORMS))
    threat = make_threat(
        norm, draw(st.integers(0, 9) if norm == "l0" else st.floats(1e-4, 9 if norm == "l1" else 0.99))
    )
    return threat, origin, point, generator


@many
@given(situations())
def test_a_projection_is_feasible_and_idempotent(situation):
    threat, origin, point, _ = situation
    projected = threat.project(origin, point)
    assert threat.contains(origin, projected).all()
    torch.testing.assert_close(threat.project(origin, projected), projected, atol=2e-6, rtol=0)


@many
@given(situations())
def test_no_allowed_point_is_nearer_than_the_projection(situation):
    threat, origin, point, generator = situation
    projected = threat.project(origin, point)
    for share in 0.01, 0.3, 1:
        other = threat.project(origin, projected.lerp(threat.sample(origin, generator), share))
        assert threat.contains(origin, other).all()
        assert (
            (point - projected).flatten(1).norm(dim=1) <= (point - other).flatten(1).norm(dim=1) * 1.0001 + 1e-5
        ).all()


@many
@given(situations())
def test_snapping_gives_an_allowed_eight_bit_image(situation):
    threat, origin, point, _ = situation
    snapped = threat.snap(origin, threat.project(origin, point))
    assert threat.contains(origin, snapped).all()
    assert torch.equal((snapped * 255).round() / 255, snapped)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_threat_excludes_nan_and_whatever_is_past_its_bound(norm):
    origin = torch.full((4, 1, 2, 2), 0.05)
    point = origin.clone()
    point[:, 0, 0, 0] += torch.tensor([0.1, 0.1001, torch.nan, -0.06])
    assert make_threat(norm, 0.1).contains(origin, point).tolist() == [True, False, False, False]


@pytest.mark.parametrize(("text", "value"), [("8/255", 8 / 255), (" 0.5 / 255", 0.5 / 255), ("1e-2", 0.01)])
def test_eps_may_be_written_as_a_fraction(text, value):
    assert make_threat("linf", text).eps == value


@many
@given(situations())
def test_the_minimum_of_a_linear_function_is_a_bound_that_a_point_nearly_reaches(situation):
    threat, origin, point, _ = situation
    origin, slopes = origin.double(), (point - origin).double()
    least, minimiser = threat.minimise(origin, slopes)
    scale = slopes.flatten(1).norm(dim=1)
    # A projection from far down the slope is a minimiser that is found in another way.
    far = threat.project(origin, origin - 1e6 * slopes / scale.view(-1, 1, 1, 1).clamp_min(1e-30))
    if threat.norm in ("l1", "l0"):
        far = origin + best_change(
            -slopes.flatten(1), origin.flatten(1), threat.norm, threat.eps, origin.shape[1]
        ).view_as(far)
    for allowed in far, threat.project(origin, minimiser):
        gap = (slopes * allowed).flatten(1).sum(1) - least
        assert (gap >= -1e-12 * scale).all()
        assert (gap <= (0.02 * threat.eps + 1e-4) * scale).all()


def test_the_l2_minimum_spends_on_other_pixels_what_the_box_denies_to_one():
    origin, slopes = torch.tensor([[0.0, 0.5]]), torch.tensor([[10.0, 1.0]])
    least, minimiser = make_threat("l2", 0.3).minimise(origin, slopes)
    torch.testing.assert_close(least, torch.tensor([0.2]))
    torch.testing.assert_close(minimiser, torch.tensor([[0.0, 0.2]]))


@pytest.mark.parametrize("eps", [0.5, 3, 20])
@pytest.mark.parametrize("shape", [(3, 224, 224), (3, 512, 512)])
def test_a_large_image_with_changes_of_equal_size_ends_inside(shape, eps):
    generator = torch.Generator().manual_seed(0)
    origin, threat = torch.randint(256, (2, *shape), generator=generator) / 255, make_threat("l2", eps)
    point = threat.project(origin, origin + torch.randn(origin.shape, generator=generator).sign())
    mended = threat.mend_rounding(origin, point.lerp(origin, -2e-5).clamp(0, 1))
    assert threat.contains(origin, mended).all()
    assert threat.contains(origin, threat.snap(origin, mended)).all()
    assert (threat.distance(origin.double(), mended.double()) > 0.999 * eps).all()


@many
@given(situations())
def test_the_l1_projection_shrinks_every_change_by_the_one_threshold_that_fits(situation):
    threat, origin, point, _ = situation
    change, box = (point - origin).double().flatten(1), origin.double().flatten(1)
    low, high = torch.zeros(4, 1).double(), change.abs().amax(1, keepdim=True)
    for _ in range(60):
        middle = (low + high) / 2
        shrunk = (box + change.sign() * (change.abs() - middle).clamp(min=0)).clamp(0, 1)
        fits = (shrunk - box).abs().sum(1, keepdim=True) <= threat.eps
        low, high = torch.where(fits, low, middle), torch.where(fits, middle, high)
    projected = make_threat("l1", threat.eps).project(origin, point).flatten(1)
    torch.testing.assert_close(projected, shrunk.float(), atol=1e-4 * (1 + float(change.abs().max())), rtol=0)


@many
@given(situations())
def test_each_row_can_have_a_radius_of_its_own(situation):
    threat, origin, point, _ = situation
    shares = torch.tensor([1, 0.75, 0.5, 0])
    together = threat.with_radii(shares * threat.eps).project(origin, point)
    for row, share in enumerate(shares.tolist()):
        torch.testing.assert_close(together[row], threat.scaled(share).project(origin, point)[row], atol=1e-4, rtol=0)


def test_l0_counts_a_pixel_once_and_takes_a_whole_eps():
    origin = torch.full((3, 3, 2, 2), 0.5)
    point = origin.clone()
    point[0, :, 0, 0], point[1, 0, 0, :], point[2, 0, 0, 0] = 1, 0.6, torch.nan
    assert make_threat("l0", 1).contains(origin, point).tolist() == [True, False, False]
    with pytest.raises(seawall.InputError, match="whole number"):
        make_threat("l0", "8/255")
