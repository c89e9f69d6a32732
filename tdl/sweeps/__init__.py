"""Sweeps over settings and seeds."""

from tdl.sweeps.cells import Trained, evaluate, trained
from tdl.sweeps.records import IncompleteWarning, load
from tdl.sweeps.saving import restore, save
from tdl.sweeps.search import LogUniform, Settings, Uniform, random_search
from tdl.sweeps.sweep import sweep

__all__ = [
    "IncompleteWarning",
    "LogUniform",
    "Settings",
    "Trained",
    "Uniform",
    "evaluate",
    "load",
    "random_search",
    "restore",
    "save",
    "sweep",
    "trained",
]
