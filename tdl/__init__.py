"""Eligibility traces and model-based planning in JAX."""

import lazy_loader

__version__ = "0.3.0"

# The public names are in __init__.pyi. Each loads on first use, so `tdl --help` is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
