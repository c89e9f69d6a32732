"""Operations on whole arrays against XLA, with seeded random shapes and wild indices."""

import jax
import numpy as np
import pytest
from jax import lax

from tdl import fuse
from tdl.fuse import Layout
from tdl.fuse.codegen.elementwise import OPERATIONS
from tdl.fuse.codegen.ops import RULES
from tdl.testing.parity.grids import GRID, data
from tdl.testing.parity.operations import FAMILIES, products, sorts
from tests.fuse.harness import LAYOUTS, check, slow

pytestmark = pytest.mark.usefixtures("poisoned_scratch")


@pytest.mark.parametrize(
    ("family", "seed", "layouts"),
    [
        *((family, 1, [LAYOUTS[1 + i % (len(LAYOUTS) - 1)]]) for i, family in enumerate(FAMILIES)),
        *(slow(family, seed, LAYOUTS) for family in FAMILIES for seed in range(3)),
    ],
)
def test_agrees_with_xla(family, seed, layouts):
    check(*family(seed), layouts=layouts)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are a CPU's vectors")
@pytest.mark.parametrize(
    ("seed", "vector_bytes"), [(2, 64), *(slow(seed, n) for seed in range(3) for n in (16, 32, 64))]
)
@pytest.mark.parametrize("family", [products, sorts])
def test_each_width_of_vector(family, seed, vector_bytes):
    check(*family(seed), layouts=[Layout(vector_bytes=vector_bytes)])


def test_these_tests_cover_every_operation():
    programs = [fuse.trace(f, args, 2) for family in FAMILIES for f, *args in [family(1)]]
    covered = {op.name for program in programs for op in program.main.walk()}
    assert set(RULES) - set(OPERATIONS) - {"lapack"} <= covered  # That has a file of its own.


def test_random_numbers_are_jaxs():
    def function(seed):
        key, other = jax.random.split(jax.random.fold_in(jax.random.key(seed), 3))
        exact = jax.random.bits(key, (37,)), jax.random.randint(other, (3, 2), 0, 10)
        return *exact, jax.random.uniform(key), jax.random.normal(other, (21,))

    check(function, np.arange(10, dtype=np.uint32).reshape(GRID), layouts=LAYOUTS[1:3], rtol=2e-6)


def test_a_reductions_first_value_is_used_once():
    x = data(np.random.default_rng(0), 100)
    check(lambda x: lax.reduce(x, np.float32(5), lax.add, (0,)), x, want=x.sum(-1) + 5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are a CPU's layouts")
@pytest.mark.parametrize("layout", [Layout(1, 64), Layout(16, 64, divergent=True)])
def test_whole_vectors_look_up_small_tables(layout):
    sizes, rng = (2, 16, 17, 33, 54, 128, 129), np.random.default_rng(0)
    tables = [rng.normal(size=(1, 1, n)).astype(np.float32) for n in sizes]
    indices = rng.integers(-3, 135, (2, 5, 144), dtype=np.int32)

    def look_up(i, *tables):
        return [x.at[(i + 1) % (len(x) + 2) - 1].get(mode="clip") for x in tables]

    check(look_up, indices, *tables, layouts=[layout])
