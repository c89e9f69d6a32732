"""What format 1 means, which tdl 0.1 and 0.2 wrote. Such a sweep grows as it began."""

import dataclasses
from typing import ClassVar

from tdl.loop import Horizon


@dataclasses.dataclass(frozen=True)
class Format1Horizon(Horizon):
    cuts_last_step: ClassVar[bool] = False


def in_format(horizon: Horizon, version: int) -> Horizon:
    """The horizon of runs that are to join those of a stored sweep."""
    return Format1Horizon(**vars(horizon)) if version == 1 else horizon
