"""Sweeps and states on disk."""
