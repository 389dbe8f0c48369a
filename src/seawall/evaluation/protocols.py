"""The sets of attacks that an audit can run."""

import typing
from dataclasses import dataclass

from seawall.evaluation.autoattack import AutoAttack
from seawall.evaluation.campaign import Campaign
from seawall.evaluation.ecoc_paper import EcocPaper
from seawall.evaluation.effort import Effort
from seawall.evaluation.search import Search
from seawall.evaluation.sodef_paper import SodefPaper


class Protocol(typing.Protocol):
    name: typing.ClassVar[str]

    def __call__(self, campaign: Campaign, effort: Effort) -> None: ...


@dataclass(frozen=True)
class Seawall:
    name: typing.ClassVar[str] = "seawall"

    def __call__(self, campaign: Campaign, effort: Effort) -> None:
        campaign.passes_per_image = effort.usual_passes
        Search(campaign, effort).run()


_ALL: list[Protocol] = [Seawall(), AutoAttack(), EcocPaper(), SodefPaper()]
PROTOCOLS = {protocol.name: protocol for protocol in _ALL}
