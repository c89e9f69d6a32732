"""Calls spread over threads, while the calling thread stays free for progress and signals."""

import collections
import concurrent.futures
import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import jax

T = TypeVar("T")

JAX_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.debug_nans,
)
"""A `with` block sets these for one thread only, so each worker has to set them again."""


class Stopped(Exception):
    """Ends a call that was told to stop."""


def in_order(
    calls: Iterable[Callable[[], T]], workers: int, stop: threading.Event, tick: Callable[[], None]
) -> Generator[T, None, None]:
    """The results of `calls`, in their order, with only a few held at once.

    `tick` is called while waiting. However this ends, it sets `stop` and waits for the calls in
    progress, which should watch that event.
    """
    pool = concurrent.futures.ThreadPoolExecutor(workers, "tdl-sweep")
    futures = (pool.submit(_with_settings(call)) for call in calls)
    try:
        pending = collections.deque(itertools.islice(futures, 2 * workers))
        while pending:
            while not pending[0].done():
                tick()
                concurrent.futures.wait([pending[0]], timeout=0.1)
            yield pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def abandonable(call: Callable[[], T], tick: Callable[[], None]) -> T:
    """The result of a call that cannot be stopped. If `tick` raises, it is left to end unheeded."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work(call: Callable[[], T]) -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # Python would wait for a pool's thread before it exits.
    threading.Thread(target=work, args=[_with_settings(call)], daemon=True).start()
    while concurrent.futures.wait([future], timeout=0.1).not_done:
        tick()
    return future.result()


def _with_settings(call: Callable[[], T]) -> Callable[[], T]:
    """`call`, under the settings that this thread has now."""
    settings = [(setting, setting.value) for setting in JAX_SETTINGS]

    def work() -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return call()

    return work


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], None]]:
    """Put off SIGTERM until the block ends. The check raises `Stopped` once it has come."""
    came: list[int] = []

    def check() -> None:
        if came:
            raise Stopped

    before = signal.getsignal(signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or before in (signal.SIG_IGN, None):
        yield check
        return
    signal.signal(signal.SIGTERM, lambda number, _: came.append(number))
    try:
        with contextlib.suppress(Stopped):
            yield check
    finally:
        signal.signal(signal.SIGTERM, before)
    if came:
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM)  # Its handler let the process live.
