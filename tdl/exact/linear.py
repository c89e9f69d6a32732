"""What linear TD(λ) does on average, on-policy or off.

Its expected update is α (b − A w), where

    A = Xᵀ D (I − γ P Λ)⁻¹ (I − γ P) X        b = Xᵀ D (I − γ P Λ)⁻¹ r

P and r are the target policy's, D holds the behaviour's stationary distribution, and Λ each
state's λ. The functions here share these arguments:

    features, key  as for `feature_matrix`
    lam            a number, an array of shape [states], or a function of the state
    policy         the target policy
    behaviour      the policy that acts; None is `policy`
    emphatic       whether D holds the emphasis of Emphatic TD(λ) instead, with an interest of 1
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from tdl.core import Array, checks, memory
from tdl.exact.chains import Undefined
from tdl.exact.mdp import MDP, ROUNDING, Task
from tdl.features import Active, Basis, Features


class ExpectedUpdate(NamedTuple):
    a: np.ndarray  # [features, features]
    b: np.ndarray  # [features]
    c: np.ndarray  # Xᵀ D X


def expected_update(
    task: Task,
    features: Any,
    lam: Any = 0.0,
    policy: Any = None,
    *,
    behaviour: Any = None,
    emphatic: bool = False,
    key: Array | None = None,
) -> ExpectedUpdate:
    """A, b and C = Xᵀ D X.

    On average, GTD(λ) moves w by α (b − A w − (C − A)ᵀ h), and h by β (b − A w − C h).
    """
    a, b, sizes, directions = _System.of(task, features, lam, policy, behaviour, emphatic, key)
    root = sizes[:, None] * directions
    memory.require(16 * root.shape[1] ** 2, f"A and C for {root.shape[1]:,} features", "use fewer")
    return ExpectedUpdate(root.T @ a @ root, root.T @ b, root.T @ root)


def td_fixed_point(
    task: Task,
    features: Any,
    lam: Any = 0.0,
    policy: Any = None,
    *,
    behaviour: Any = None,
    emphatic: bool = False,
    key: Array | None = None,
) -> np.ndarray:
    """The weights, of shape [features], at which linear TD(λ) is at rest on average: A w = b.

    Where features are redundant this is the shortest such w, which is the one that accumulating
    traces approach from w = 0. Off-policy, TD(λ) may move away from it: see `is_stable`.
    """
    system = _System.of(task, features, lam, policy, behaviour, emphatic, key)
    if behaviour is not None and system.singular:
        raise Undefined("the expected update is singular, so TD(λ) has no single fixed point")
    return system.directions.T @ (np.linalg.solve(system.a, system.b) / system.sizes)


def projected_bellman_error(
    task: Task,
    features: Any,
    w: Any,
    lam: Any = 0.0,
    policy: Any = None,
    *,
    behaviour: Any = None,
    key: Array | None = None,
) -> np.ndarray:
    """√PBE = ‖Π (T^λ X w − X w)‖_D for w of shape [..., features], or inf where w diverged."""
    a, b, sizes, directions = _System.of(task, features, lam, policy, behaviour, False, key)
    w = np.asarray(w, float)
    if w.shape[-1:] != directions.shape[1:]:
        raise ValueError(f"w must have shape [..., {directions.shape[1]}], not {w.shape}")
    finite = np.isfinite(w).all(-1)
    errors = b - (np.where(finite[..., None], w, 0) @ directions.T * sizes) @ a.T
    return np.where(finite, np.linalg.norm(errors, axis=-1), np.inf)


def is_stable(
    task: Task,
    features: Any,
    lam: Any = 0.0,
    policy: Any = None,
    *,
    behaviour: Any = None,
    emphatic: bool = False,
    correction: float | None = None,
    key: Array | None = None,
) -> bool:
    """Whether the expected update converges from any weights, if its step size is small enough.

    It does if A's eigenvalues have positive real parts, leaving aside redundant features.

    Args:
        correction: β / α, to ask this of GTD(λ) and its two sets of weights.
    """
    system = _System.of(task, features, lam, policy, behaviour, emphatic, key)
    a, c = system.sizes[:, None] * system.a * system.sizes, np.diag(system.sizes**2)
    if correction is not None:
        ratio = checks.positive("correction", correction)
        a = np.block([[a, (c - a).T], [ratio * a, ratio * c]])
    rates = np.linalg.eigvals(a)
    return not system.singular and bool((rates.real > -ROUNDING * abs(rates).max(initial=0)).all())


def feature_matrix(task: Task, features: Any, *, key: Array | None = None) -> np.ndarray:
    """X, whose row s is the feature vector of state s.

    Args:
        features: One of `tdl.features`, the `Basis` that an agent built from one, or X itself.
        key: What random features are drawn from. None is `jax.random.key(0)`.
    """
    spec = MDP.of(task).spec
    states = np.arange(spec.states or 0, dtype=np.int32)
    if isinstance(features, Features):
        features = features.build(jax.random.key(0) if key is None else key, spec)
    if isinstance(features, Basis):
        size = features.size
        what = f"a matrix of {len(states):,} states by {size:,} features"
        memory.require(24 * len(states) * size, what, "use fewer of either")
        features = jax.vmap(features)(jax.numpy.asarray(states))
        if isinstance(features, Active):
            active, features = np.asarray(features.indices), np.zeros((len(states), size))
            np.add.at(features, (states[:, None], active.reshape(len(states), -1)), 1)
    x = np.asarray(checks.finite("features", features))
    if x.ndim != 2 or len(x) != len(states) or not x.size:
        raise ValueError(f"features must have shape [{len(states)}, features], not {x.shape}")
    return x


class _System(NamedTuple):
    """A and b in coordinates that make the features orthonormal under D, and drop redundant ones.

    Weights w have the coordinates sizes · (directions @ w).
    """

    a: np.ndarray
    b: np.ndarray
    sizes: np.ndarray
    directions: np.ndarray

    @classmethod
    def of(
        cls,
        task: Task,
        features: Any,
        lam: Any,
        policy: Any,
        behaviour: Any,
        emphatic: bool,
        key: Array | None,
    ) -> "_System":
        mdp = MDP.of(task)
        x, states = feature_matrix(task, features, key=key), len(mdp.start)
        what = f"a linear system of {states:,} states by {x.shape[1]:,} features"
        memory.require(8 * x.nbytes, what, "use fewer of either")
        lam = checks.fraction("lam", jax.vmap(lam)(np.arange(states)) if callable(lam) else lam)
        if np.shape(lam) not in ((), (states,)):
            raise ValueError(f"lam must be a number or have shape {(states,)}, not {np.shape(lam)}")
        chain, rewards = mdp.under(policy)
        seen = chain if behaviour is None else mdp.under(behaviour)[0]
        reached = seen.reached(mdp.start > 0)
        if behaviour is not None:
            missed = (mdp.table(policy) > 0) & (mdp.table(behaviour) == 0) & reached[:, None]
            for s, a in np.argwhere(missed)[:1]:
                raise Undefined(f"policy takes action {a} in state {s}, but behaviour never does")
        chain, weights = chain.stopped(~reached).discounted(mdp.gamma), seen.occupancy(mdp.start)
        if not chain.reaching(chain.ends > 0).all():
            raise Undefined("γ = 1 and episodes need not end, so TD(λ) has no single fixed point")
        if emphatic:
            followon = chain.solve(weights, transpose=True).clip(0)
            weights = (lam * weights + (1 - lam) * followon) * (weights > 0)
        root = np.sqrt(weights)[:, None]
        u, sizes, directions = np.linalg.svd(root * x, full_matrices=False)
        kept = sizes > ROUNDING * sizes.max()
        x = x @ (directions[kept].T / sizes[kept])
        errors = chain.discounted(lam).solve(np.column_stack([x - chain.matrix() @ x, rewards]))
        system = (root * u[:, kept]).T @ errors
        return cls(system[:, :-1], system[:, -1], sizes[kept], directions[kept])

    @property
    def singular(self) -> bool:
        return bool(np.linalg.svd(self.a, compute_uv=False).min(initial=1) < ROUNDING)
