"""LLVM IR for a GPU, with notes among its lines for what can only be decided at the end."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tdl.fuse.codegen.builder import Builder, Value, constant

WARP = 32
THREADS = 64
"""Per block, where each thread has a run of its own."""
UNKNOWN_TRIPS = 64
"""How often a loop is taken to run, if its code does not say."""
EVERYONE = constant("i32", -1)
"""The mask of a whole warp."""


@dataclass(eq=False)
class Note:
    """A line whose code is written later. As text, it is a comment."""

    line: int
    loops: tuple["Loop", ...]  # that hold it, outermost first


@dataclass(eq=False)
class Loop:
    first_line: int
    last_line: int = 0
    trips: int = UNKNOWN_TRIPS
    counted: bool = False
    """Whether it passes over an array. If not, it is the program's own, or the one over items."""


class GpuBuilder(Builder):
    """`team` is the number of threads that share a run."""

    predicts_branches = False

    def __init__(self, team: int) -> None:
        super().__init__()
        self.team, self.notes, self.loops = team, list[Note](), list[Loop]()
        self.thread = self.register("tid")
        self.lane = self.thread
        if team > WARP:
            self.lane = self.binary("and", self.thread, constant("i32", WARP - 1))
        self.entry, self.lines = self.lines, []

    def register(self, name: str) -> Value:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32")

    def pointer(self, address: Value) -> Value:
        """In global memory, which spares each access the test of where it is."""
        name = self.emit("ptr", 1, f"inttoptr {address} to ptr addrspace(1)").name
        return self.emit("ptr", 1, f"addrspacecast ptr addrspace(1) {name} to ptr")

    def uniform(self, condition: Value) -> Value:
        """A team's threads agree on it. A vote proves that to ptxas, which would otherwise check
        for divergence at each barrier and shuffle that the branch leads to."""
        return self.vote(condition, WARP) if self.team > 1 else condition

    def barrier(self, threads: int) -> None:
        """Wait for the rest of the warp, or of the block."""
        if threads == WARP:
            self.call("llvm.nvvm.bar.warp.sync", "void", EVERYONE)
        else:
            self.call("llvm.nvvm.barrier.cta.sync.aligned.all", "void", constant("i32", 0))

    def vote(self, flag: Value, threads: int) -> Value:
        """Whether any thread of the warp, or of the block, has `flag` set."""
        if threads == WARP:
            return self.call("llvm.nvvm.vote.any.sync", "i1", EVERYONE, flag)
        votes = self.call("llvm.nvvm.barrier0.or", "i32", self.cast("zext", flag, "i32"))
        return self.binary("icmp ne", votes, constant("i32", 0))

    # Notes

    def here(self) -> tuple[int, tuple[Loop, ...]]:
        return len(self.lines), tuple(self.loops)

    def note(self, note: Note) -> None:
        self.notes.append(note)
        self.do(";")

    @contextlib.contextmanager
    def at(self, note: Note) -> Iterator[None]:
        """Emit the code of a note, in its place."""
        lines, self.lines = self.lines, []
        yield
        lines[note.line], self.lines = "\n".join(self.lines), lines

    def undo(self, line: int) -> None:
        """Forget the code from this line on."""
        del self.lines[line:]
        while self.notes and self.notes[-1].line >= line:
            self.notes.pop()

    @contextlib.contextmanager
    def forever(self, most_unrolled: float = 0) -> Iterator[str]:
        """LLVM may unroll any loop here: a GPU hides its latencies only with work in hand."""
        self.loops.append(Loop(len(self.lines)))
        with super().forever() as end:
            yield end
        self.loops.pop().last_line = len(self.lines)

    @contextlib.contextmanager
    def count(self, times: int | Value) -> Iterator[Value]:
        with super().count(times) as counter:
            self.loops[-1].counted = True
            if isinstance(times, int):
                self.loops[-1].trips = times
            yield counter
