"""Steps that were recorded: a `Transition` whose fields have time as their first axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import checks
from tdl.core.types import Spec, Transition

check_breaks = checks.one_of("error", "cut")


def stacked(transitions: Transition, spec: Spec | None) -> tuple[Transition, int | None]:
    """The steps as arrays of one length, and how many environments' columns they came in, if any.

    A single number stands for every step. Columns follow one another, each ending an episode.
    """
    if isinstance(transitions, list | tuple):
        raise TypeError(
            "transitions must be one Transition of arrays, time first. Make it from a list with "
            "jax.tree.map(lambda *x: jnp.stack(x), *steps)"
        )
    checks.instance(Transition, "tdl.Transition(obs=..., ...)")("transitions", transitions)
    fields = {
        name: x if isinstance(x, jax.Array) else _numpy(x).asarray(x)
        for name, x in vars(transitions).items()
        if x is not None
    }
    lengths = {name: len(x) for name, x in fields.items() if x.ndim}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"transitions must share one first axis, of time, but have {lengths}")
    steps, columns = max(lengths.values()), _columns(fields, spec)
    for name, x in fields.items():
        if not x.ndim:
            fields[name] = _numpy(x).full(steps * (columns or 1), x)
        elif columns:
            if x.shape[:2] != (steps, columns):
                raise ValueError(
                    f"these steps are [time, environments] = [{steps}, {columns}], so the shape of "
                    f"{name} must begin like that, but it is {x.shape}. In a single stream, last "
                    "has shape [time] however many predictions there are"
                )
            fields[name] = _numpy(x).asarray(x).swapaxes(0, 1).reshape(-1, *x.shape[2:])
    if columns:
        final = np.arange(steps * columns) % steps == steps - 1
        fields["last"] = _numpy(fields["last"]).logical_or(fields["last"], final)
    return Transition(**fields), columns


def _numpy(x: Any) -> Any:
    """NumPy wherever it will do, because its results can be checked even inside `jit`."""
    return jnp if checks.is_traced(x) else np


def _columns(fields: dict[str, Any], spec: Spec | None) -> int | None:
    """The size of the axis of environments. `last` tells if there is one, or else the spec."""
    obs, reward, last = fields["obs"], fields["reward"], fields["last"]
    if last.ndim > 2 or 0 in last.shape[1:]:
        raise ValueError(f"last must have shape [time] or [time, environments], not {last.shape}")
    if last.ndim:
        return last.shape[1] if last.ndim == 2 else None
    if obs.ndim < 2 or obs.shape[:2] != reward.shape[:2]:
        return None
    if spec is not None:
        return obs.shape[1] if obs.shape[2:] == spec.obs_shape else None
    if obs.ndim == reward.ndim == 2 and jnp.issubdtype(obs.dtype, jnp.floating):
        return None  # A vector of signals, each of which is predicted.
    steps, size = obs.shape[:2]
    raise ValueError(
        f"obs of shape {obs.shape} with reward of shape {reward.shape} is ambiguous: give last the "
        f"shape ({steps}, {size}) for {size} environments, or ({steps},) for {size} predictions"
    )


def cut(steps: Transition, breaks: str, columns: int | None = None) -> Transition:
    """The steps, with an episode's end wherever the next row does not go on from this one.

    Unless `breaks` is "cut", such a break is an error if it can be seen, as it can outside `jit`.
    One where the discount is 0 is not: that is a terminal, whatever `last` says.
    """
    check_breaks("breaks", breaks)
    pairs = {"obs": (steps.obs, steps.next_obs)}
    if steps.action is not None and steps.next_action is not None:
        pairs["action"] = steps.action, steps.next_action
    gaps = {name: _gaps(name, *pair) for name, pair in pairs.items()}
    xp = _numpy((gaps, steps.last))
    last = xp.asarray(steps.last, bool)
    broken = ~last & (gaps["obs"] | gaps.get("action", False))
    refuse = breaks == "error" and not checks.is_traced((broken, steps.discount))
    if refuse and (rows := np.flatnonzero(broken & _bootstraps(steps))).size:
        name = "obs" if gaps["obs"][rows[0]] else "action"
        raise ValueError(_describe_break(name, *pairs[name], rows, columns))
    return steps.replace(last=last | broken)


def _gaps(name: str, now: Any, after: Any) -> Any:
    """[steps]: whether `after` differs from the next row's `now` by more than rounding."""
    if now.shape != after.shape:
        raise ValueError(f"{name} has shape {now.shape}, but next_{name} has {after.shape}")
    xp = _numpy((now, after))
    now, after, entries = xp.asarray(now), xp.asarray(after), tuple(range(1, now.ndim))
    said, found, before = after[:-1], now[1:], now[:-1]
    gaps = (said != found).any(entries)
    if kinds := [x.dtype for x in (now, after) if jnp.issubdtype(x.dtype, jnp.floating)]:
        # A few roundings in float32, or one to the narrower of two types.
        narrow = max(float(jnp.finfo(kind).eps) for kind in kinds) * (now.dtype != after.dtype)
        tolerance = max(4 * float(np.finfo(np.float32).eps), narrow)
        rows = gaps if xp is np else slice(None)
        said, found, before = (x[rows].astype(float) for x in (said, found, before))
        with np.errstate(invalid="ignore"):
            # The value before sets the scale where a signal passes through 0.
            close = abs(said - found) < tolerance * xp.maximum(abs(found), abs(before))
        differs = ~(close | (said == found) | (xp.isnan(said) & xp.isnan(found))).all(entries)
        if xp is np:
            gaps[gaps] = differs
        else:
            gaps = differs
    return xp.concatenate([gaps, xp.zeros(min(len(now), 1), bool)])


def _describe_break(name: str, now: Any, after: Any, rows: Any, columns: int | None) -> str:
    column, row = divmod(int(rows[0]), len(now) // (columns or 1))
    pair = np.asarray(after)[rows[0]], np.asarray(now)[rows[0] + 1]
    said, found = (np.array2string(x, threshold=8) for x in pair)
    return (
        f"the steps do not chain: row {row}{f' of environment {column}' if columns else ''} is not "
        f"last, but its next_{name} is {said} and row {row + 1}'s {name} is {found} (breaks in "
        f"all: {len(rows)}). Set last=True where an episode ends, give interleaved environments as "
        '[time, environments], or pass breaks="cut" to treat each break as a time limit'
    )


def _bootstraps(steps: Transition) -> Any:
    """[steps]: whether any prediction's discount is above 0."""
    return np.any(np.asarray(steps.discount) != 0, tuple(range(1, steps.discount.ndim)))


def tidy(step: Transition) -> Transition:
    """One step, ready to learn from. What follows a terminal is worth 0, even if logged as NaN."""
    after = step.next_obs
    if jnp.issubdtype(after.dtype, jnp.floating) and step.obs.shape == after.shape:
        after = jnp.where(jnp.all(step.discount == 0) & ~jnp.isfinite(after), step.obs, after)
    return step.replace(next_obs=after, last=step.last.astype(bool))


def predictions_in(steps: Transition) -> int | None:
    """The size of the trailing axis of reward and discount, if either has one."""
    sizes = {x.shape[1:] for x in (steps.reward, steps.discount)} - {()}
    if len(sizes) > 1 or any(len(size) > 1 for size in sizes):
        raise ValueError(
            "reward and discount must each have shape [steps] or [steps, predictions], "
            f"not {steps.reward.shape} and {steps.discount.shape}"
        )
    return sizes.pop()[0] if sizes else None


def check_fit(steps: Transition, spec: Spec) -> None:
    """JAX clamps an index that is out of range, which would learn about the wrong state."""
    shapes = {"obs": spec.obs_shape, "next_obs": spec.obs_shape, "last": (), "behaviour_prob": ()}
    for name, wanted in shapes.items():
        if (x := getattr(steps, name)) is not None and x.shape[1:] != wanted:
            raise ValueError(
                f"each {name} must have shape {wanted}, not {x.shape[1:]}: time is the first "
                "axis. For several environments, give last the shape [time, environments]"
            )
    if checks.is_traced(steps):
        return
    if steps.behaviour_prob is not None:
        checks.positive("behaviour_prob", steps.behaviour_prob)
        if not spec.continuous:
            checks.fraction("behaviour_prob", steps.behaviour_prob)
    actions = None if spec.continuous or spec.actions == 1 else spec.actions
    # What follows a terminal step is never used, so it may be anything.
    used = _bootstraps(steps)
    for name, size in (("obs", spec.states), ("action", actions)):
        for field, rows in ((name, slice(None)), (f"next_{name}", used)):
            if size is not None and getattr(steps, field) is not None:
                x = np.asarray(getattr(steps, field))[rows]
                if x.dtype.kind not in "iu":
                    raise TypeError(f"{field} must hold integers, not {x.dtype}")
                if (bad := x[(x < 0) | (x >= size)]).size:
                    raise ValueError(f"{field} must be from 0 to {size - 1}, not {bad[0]}")
