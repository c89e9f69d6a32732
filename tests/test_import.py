import subprocess
import sys

IMPORT_EVERYTHING = """
import importlib, os, pkgutil
import jax, numpy
from jax._src import xla_bridge

def settings():
    return dict(jax.config.values), numpy.geterr(), numpy.get_printoptions(), dict(os.environ)

before = settings()
import tdl
for module in pkgutil.walk_packages(tdl.__path__, "tdl."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
        assert not xla_bridge.backends_are_initialized(), module.name
for name in tdl.__all__:
    getattr(tdl, name)
assert not xla_bridge.backends_are_initialized()
for old, new in zip(before, settings()):
    assert old == new, {name: x for name, x in new.items() if old.get(name) != x}
"""

SOLVE_A_SMALL_TASK = """
import sys, tdl
walk = tdl.envs.RandomWalk()
tdl.exact.q_star(walk), tdl.exact.stationary_distribution(walk)
assert "scipy.sparse" not in sys.modules
"""

IMPORT_WHILE_SWEEPING = """
import sys, threading, tdl
threads = set()
sys.addaudithook(
    lambda event, args: event == "import" and args[0] in ("xarray", "pandas")
    and threads.add(threading.current_thread())
)
tdl.sweep, tdl.evaluate
assert not threads
tdl.sweep(tdl.TDLambda(), tdl.envs.RandomWalk(), seeds=1, episodes=1)
assert threads == {threading.main_thread()}
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_importing_starts_no_backend_and_changes_no_setting():
    python(IMPORT_EVERYTHING)


def test_small_tasks_are_solved_without_importing_scipy():
    python(SOLVE_A_SMALL_TASK)


def test_a_sweep_imports_xarray_only_in_its_own_thread():
    python(IMPORT_WHILE_SWEEPING)
