from .hints import blank
from .ir.graph import Unsupported
from .layout import Layout
from .mapping import GridMap, check_device, trace

__all__ = ["GridMap", "Layout", "Unsupported", "blank", "check_device", "trace"]
