from .cells import Trained, evaluate, trained
from .entry import sweep
from .records import IncompleteWarning, load
from .saving import restore, save
from .search import LogUniform, Settings, Uniform, random_search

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
