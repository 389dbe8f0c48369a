import pytest
import torch
from oracle import EPS, linear_case

from seawall.attacks.label_only import BoundaryWalk
from seawall.runtime.seeds import stream
from seawall.threats.catalogue import make_threat


@pytest.mark.parametrize("norm", EPS)
def test_the_walk_breaks_nearly_all_that_a_gradient_would(norm):
    case, generator = linear_case(2), stream(0)
    threat = make_threat(norm, 3 * EPS[norm])

    @torch.no_grad()
    def is_error(points):
        return case.model(points).argmax(1) != case.y

    walk = BoundaryWalk(threat, case.x, torch.full_like(case.x, torch.inf), torch.zeros_like(case.x))
    walk = walk.nearer(1 - case.x, is_error).nearer(case.x, is_error)
    breakable = (~case.robust(norm, threat.eps)).sum()
    assert threat.reaches(walk.distance()).sum() < breakable / 2
    for number in range(30):
        walk = walk.step(number, is_error, generator)
    assert threat.contains(case.x, walk.proposal()).all()
    assert is_error(walk.proposal()).sum() >= breakable - 4
