"""Sweeps that choose their best settings. This lies above both sweeps and analysis."""

from tdl.tuning.stages import Tuned, tune

__all__ = ["Tuned", "tune"]
