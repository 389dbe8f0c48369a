from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import seawall
from seawall.auditing.search.guide_trial import try_guides
from seawall.auditing.unmasking.diagnosis import own_guide


@dataclass
class TrialAlone:
    guides: int
    name = "trial"

    def __call__(self, context, effort):
        own = own_guide(context)
        try_guides(context, [own, replace(own, blurred=True)][: self.guides])
        self.attacked = int(context.state.attacked.sum())
        return []


@pytest.mark.parametrize(("side", "guides", "attacked"), [(32, 1, 16), (224, 1, 4), (224, 2, 16)])
def test_only_a_lone_guide_is_tried_on_fewer_large_images(side, guides, attacked):
    torch.manual_seed(0)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 10))
    x, protocol = torch.rand(18, 3, side, side), TrialAlone(guides)
    seawall.audit(model, (x, model(x).argmax(1)), 1e-6, protocol=protocol, proofs=False, progress=False)
    assert protocol.attacked == attacked
