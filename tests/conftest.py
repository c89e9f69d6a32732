"""Fixtures that several test files use."""

import gc
import os

import jax
import pytest

# Otherwise each worker and each child process takes three quarters of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

COMPILATION = "/jax/core/compile/backend_compile_duration"


def pytest_configure(config):
    """XLA's compiling takes most of the default tests' time. Any other `-m` keeps its defaults."""
    gc.set_threshold(50_000)
    if config.option.markexpr == "not slow":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture
def x64():
    """Run the test in float64."""
    with jax.enable_x64():
        yield


@pytest.fixture
def accelerator(monkeypatch):
    """Sweeps take the path of a GPU, on whatever device there is."""
    monkeypatch.setattr("tdl.fuse.devices.platform", lambda device: "gpu")


@pytest.fixture
def compilations():
    """A list that gains the name of each function that XLA compiles during the test."""
    names = []

    def listen(event, seconds, **details):
        if event == COMPILATION:
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="session")
def _own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TDL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
