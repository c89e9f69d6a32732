"""What depends on what. One relation answers every such question that the compiler has."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tdl.fuse.ir.graph import Block, Op, Var


class Dependence:
    """For a program, which variables each variable's value can depend on."""

    def __init__(self, main: Block) -> None:
        self.main = main
        self.sources: dict[Var, list[Var]] = {}
        for op in main.walk():
            self._link(op)
        self.users: dict[Var, list[Var]] = defaultdict(list)
        for var, sources in self.sources.items():
            for source in sources:
                self.users[source].append(var)

    def upstream(self, variables: Iterable[Var]) -> set[Var]:
        """These variables, and all that they depend on."""
        return _closure(variables, self.sources)

    def downstream(self, variables: Iterable[Var]) -> set[Var]:
        """These variables, and all that depend on them."""
        return _closure(variables, self.users)

    def steering(self) -> set[Var]:
        """All that can affect a branch or an address.

        Runs that differ in none of it execute the same instructions on the same elements.
        """
        return self.upstream(var for op in self.main.walk() for var in _steers(op))

    def _link(self, op: Op) -> None:
        if op.name == "while":
            test, body = op.regions
            for i, first in enumerate(op.operands):
                self.sources[body.args[i]] = [first, body.results[i], *test.results]
                self.sources[test.args[i]] = self.sources[op.results[i]] = [body.args[i]]
        elif op.name == "case":
            for i, result in enumerate(op.results):
                self.sources[result] = [*op.operands, *(branch.results[i] for branch in op.regions)]
        else:
            # Any other operation stands or falls whole, with its region.
            inner = [var for region in op.regions for var in region.results]
            for result in op.results:
                self.sources[result] = op.inputs() + inner


def _steers(op: Op) -> list[Var]:
    match op.name:
        case "while":
            return op.regions[0].results
        case "case":
            return op.operands
        case "gather" | "dynamic_slice":
            return op.operands[1:]
        case "dynamic_update_slice":
            return op.operands[2:]
        case "scatter":
            return [op.operands[len(op.results)]]
    return []


def _closure(seeds: Iterable[Var], edges: Mapping[Var, list[Var]]) -> set[Var]:
    seen = set(seeds)
    stack = list(seen)
    while stack:
        for var in edges.get(stack.pop(), ()):
            if var not in seen:
                seen.add(var)
                stack.append(var)
    return seen
