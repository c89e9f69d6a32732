"""All that leans on JAX's inner workings: its traces and caches, batching, types and indexing."""
