"""The loop that joins an agent to its experience."""

from tdl.loop.carry import Budget, Carry
from tdl.loop.evaluation import evaluate
from tdl.loop.horizon import Horizon
from tdl.loop.interaction import Loop
from tdl.loop.measures import Measure
from tdl.loop.replay import replay
from tdl.loop.run import problem, run

__all__ = ["Budget", "Carry", "Horizon", "Loop", "Measure", "evaluate", "problem", "replay", "run"]
