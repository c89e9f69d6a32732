from .cells import Trained, evaluate, trained
from .entry import sweep
from .labels import Named
from .netcdf import to_netcdf
from .records import IncompleteWarning, load
from .saving import restore, save
from .search import LogUniform, Settings, Uniform, random_search
from .ties import Tied

__all__ = [
    "IncompleteWarning",
    "LogUniform",
    "Named",
    "Settings",
    "Tied",
    "Trained",
    "Uniform",
    "evaluate",
    "load",
    "random_search",
    "restore",
    "save",
    "sweep",
    "to_netcdf",
    "trained",
]
