"""A program as a graph: read from StableHLO, simplified and scheduled."""
