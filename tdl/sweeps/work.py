"""A variant of the grid, cut into blocks of one shape that an engine can run."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tdl.core import Tree
from tdl.loop import Horizon, Loop, measures, truth
from tdl.loop.pairing import check_lam
from tdl.sweeps import problems, variables
from tdl.sweeps.blocks import Numbers, as_array, even_shape
from tdl.sweeps.grid import canonical, cell, extent, section
from tdl.sweeps.jobs import Job, program_of
from tdl.sweeps.states import size_in_bytes
from tdl.sweeps.variants import Variant

PROBLEM_BYTES = 2**27
"""The most memory for the randomly drawn problems of one block."""


class Work:
    """The runs of one variant. Constructing it finds bad input, and compiles nothing."""

    def __init__(
        self,
        variant: Variant,
        seeds: Numbers,
        horizon: Horizon,
        wanted: measures.Wanted,
        keep_state: bool,
    ) -> None:
        agent, env = variant.example
        check_lam(agent, env)
        self.variant, self.horizon = variant, horizon
        self.shape = (*map(len, variant.rows), len(seeds))
        self.rank = len(self.shape)
        self.seeds = seeds
        self.problem_bytes = 0
        if env.is_random:
            env = jax.eval_shape(lambda: env.draw(jax.random.key(0)))
            self.problem_bytes = size_in_bytes(env)
        horizon.check(agent, env)
        scored = env.has_model and agent.target is not None
        self.measures = measures.choose(wanted, horizon, scored, env.measures)
        self.errors = measures.errors_in(self.measures)
        self.named, known = wanted is not None, None
        self.notes = {"questions": str(env.spec.predictions or "")}
        if self.errors and agent.target is not None:
            self.action_values = truth.predicts_action_values(agent, env.spec)
            self.notes["target"] = truth.target_name(agent.target, self.action_values)
            known = truth.unknown(env.spec, self.action_values, self.errors)
        agent = cell(variant.setups.agent, (0,) * self.rank)
        loop = Loop(agent=agent, env=env, truth=known, horizon=horizon, measures=self.measures)
        job = Job(loop=loop, seeds=np.uint32(0), keep_state=keep_state)
        self.example = jax.tree.map(canonical, job)
        self.program = program_of(self.example)
        self.footprint = self.program.footprint
        self.variables = variables.describe(self.measures, self.program.carry.measures)
        self.notes["primary"] = variables.primary(
            variant.example.agent, env, self.variables, horizon
        )
        self._problems: dict[Any, Tree] = {}

    def block_shape(self, most_runs: int) -> tuple[int, ...]:
        return even_shape(self.shape, most_runs, PROBLEM_BYTES // max(self.problem_bytes, 1) or 1)

    def job(self, cut: Sequence[slice], shape: Sequence[int]) -> Job:
        """A short block repeats its last rows, so that every job has the one compiled shape."""
        *rows, seeds = (
            as_array(every[part]).take(np.arange(n), mode="clip")
            for every, part, n in zip(
                [*map(range, self.shape[:-1]), self.seeds], cut, shape, strict=True
            )
        )
        agents, envs = section(self.variant.setups, rows)
        seeds = seeds.astype(np.uint32)[(None,) * len(rows)]
        targets = agents.target if self.errors else None
        varied = extent((envs, targets), self.rank)
        key = tuple(x.tobytes() for x, n in zip(rows, varied, strict=False) if n > 1)
        key += (seeds.tobytes(),) * envs.is_random
        if key not in self._problems:
            envs, known = problems.draw(envs, seeds), None
            if targets is not None:
                known = problems.solve(
                    envs, targets, self.rank, self.action_values, self.errors, needed=self.named
                )
            if self.problem_bytes:
                self._problems.clear()
            self._problems[key] = jax.tree.map(canonical, (envs, known))
        envs, known = self._problems[key]
        agents = jax.tree.map(canonical, agents)
        loop = self.example.loop.replace(agent=agents, env=envs, truth=known)
        return self.example.replace(loop=loop, seeds=seeds)
