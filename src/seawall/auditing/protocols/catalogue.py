"""The sets of attacks that an audit can run."""

import typing
from dataclasses import dataclass

from seawall.auditing.context import AttackContext
from seawall.auditing.protocols.autoattack import AutoAttack
from seawall.auditing.protocols.default import Search
from seawall.auditing.protocols.ecoc_paper import EcocPaper
from seawall.auditing.protocols.sodef_paper import SodefPaper
from seawall.auditing.search.effort import Effort


class Protocol(typing.Protocol):
    name: typing.ClassVar[str]

    def __call__(self, context: AttackContext, effort: Effort) -> None: ...


@dataclass(frozen=True)
class Seawall:
    name: typing.ClassVar[str] = "seawall"

    def __call__(self, context: AttackContext, effort: Effort) -> None:
        context.passes_per_image = effort.usual_passes
        Search(context, effort).run()


_ALL: list[Protocol] = [Seawall(), AutoAttack(), EcocPaper(), SodefPaper()]
PROTOCOLS = {protocol.name: protocol for protocol in _ALL}
