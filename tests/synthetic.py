"""Made-up results, shaped like those of a sweep."""

import numpy as np
import xarray as xr

ERROR = {"measure": "rms_error", "better": "lower", "worst": np.inf}
RETURN = {"measure": "episode_return", "better": "higher", "worst": -np.inf}


def runs(values, attrs=ERROR, **axes):
    """An array over the given axes, and then seeds."""
    values = np.asarray(values, float)
    coords = axes | {"seed": np.arange(values.shape[-1])}
    return xr.DataArray(values, coords, list(coords), attrs.get("measure"), dict(attrs))


def on_tasks(values, attrs=RETURN):
    """An array [agents, tasks, seeds], with the agents a, b, ... and the tasks t0, t1, ...."""
    agents, tasks, _ = np.shape(values)
    return runs(values, attrs, agent=list("abcdef"[:agents]), env=[f"t{i}" for i in range(tasks)])


def sweep_result(seeds=8):
    """A bowl with its lowest point at λ = 0.5, α = 0.25. Seed 1 of λ = 1, α = 1 diverges."""
    coords = {
        "lam": [0, 0.5, 1],
        "alpha": 2.0 ** np.arange(-4, 1),
        "seed": np.arange(seeds),
        "episode": np.arange(1, 5),
    }
    lam, alpha, _, episode = np.meshgrid(*coords.values(), indexing="ij")
    noise = np.random.default_rng(0).normal(0, 0.01, lam.shape)
    error = (lam - 0.5) ** 2 + np.log(4 * alpha) ** 2 + 1 / episode + noise
    error[-1, -1, 1, 2:] = np.inf
    variables = {
        "rms_error": (list(coords), error.astype(np.float32), ERROR),
        "diverged": (list(coords)[:-1], np.isinf(error[..., -1])),
    }
    return xr.Dataset(variables, coords)


def interval_result(returns, counts):
    """The returns of the episodes that ended in each interval, from arrays [seeds, intervals]."""
    dims, returns = ("seed", "step"), np.asarray(returns, np.float32)
    attrs = RETURN | {"measure": "finished_return", "weight": "ended", "empty": "worst"}
    coords = {"step": 100 * np.arange(1, returns.shape[1] + 1), "ended": (dims, np.array(counts))}
    return xr.Dataset({"finished_return": (dims, returns, attrs)}, coords)


def comparison(flat):
    """Two agents on two tasks, with an axis of their own each, as one list or as a whole grid.

    On "easy" the best α is 0.2, and on "hard" 0.4. The best λ is 0.5, and the best n is 2.
    """
    axes = {"alpha": [0.1, 0.2, 0.4, 0.8], "lam": [0, 0.5, 0.9], "n": [1, 2, 4]}
    alpha, lam, n = (xr.DataArray(x, {name: x}, name) for name, x in axes.items())
    centre = xr.DataArray([0.2, 0.4], {"env": ["easy", "hard"]}, "env")
    time = {"seed": np.arange(6), "episode": [1, 2, 3]}
    luck = xr.DataArray(np.random.default_rng(0).normal(0, 0.01, (6, 3)), time, list(time))
    shared = np.log2(alpha / centre) ** 2 + luck + 1 / luck.episode
    errors = {"td": shared + (lam - 0.5) ** 2, "n-step": shared + np.log2(n / 2) ** 2 + 0.5}
    if not flat:
        grid = xr.concat(xr.broadcast(*errors.values()), "agent").assign_coords(agent=list(errors))
        grid.lam.attrs, grid.n.attrs = {"lacked_by": '["n-step"]'}, {"lacked_by": '["td"]'}
        grid = grid.transpose("agent", "env", *axes, ...)
        return grid.assign_attrs(ERROR).to_dataset(name="rms_error")
    rows = [("td", a, x, np.nan) for a in axes["alpha"] for x in axes["lam"]]
    rows += [("n-step", a, np.nan, x) for a in axes["alpha"] for x in axes["n"]]
    own = [{k: v for k, v in zip(axes, row[1:], strict=True) if v == v} for row in rows]
    cells = [errors[row[0]].sel(at, drop=True) for row, at in zip(rows, own, strict=True)]
    coords = {k: ("setting", list(x)) for k, *x in zip(["agent", *axes], *rows, strict=True)}
    coords["setting"] = [f"{row[0]}: {at}" for row, at in zip(rows, own, strict=True)]
    listed = xr.concat(cells, "setting").assign_coords(coords).transpose("setting", "env", ...)
    return listed.assign_attrs(ERROR).to_dataset(name="rms_error")
