"""How a sweep is computed."""
