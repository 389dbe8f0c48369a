"""The sets of attacks that an audit can run."""

import typing

from seawall.auditing.checks import Check
from seawall.auditing.context import AttackContext
from seawall.auditing.protocols.autoattack import AutoAttack
from seawall.auditing.protocols.default import Seawall
from seawall.auditing.protocols.ecoc_paper import EcocPaper
from seawall.auditing.protocols.sodef_paper import SodefPaper


class Protocol(typing.Protocol):
    name: typing.ClassVar[str]

    def __call__(self, context: AttackContext, effort: str) -> list[Check] | None:
        """Attack the open images. Returns the checks that it ran; one that it leaves out counts as not run."""


_ALL: list[Protocol] = [Seawall(), AutoAttack(), EcocPaper(), SodefPaper()]
PROTOCOLS = {protocol.name: protocol for protocol in _ALL}
