"""A variant's runs, as JAX functions and their inputs."""
