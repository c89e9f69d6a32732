"""A sweep's dataset."""
