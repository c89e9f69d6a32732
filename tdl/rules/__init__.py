"""The kit for writing a learning rule."""
