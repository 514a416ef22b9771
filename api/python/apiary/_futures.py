"""Futures for calls that wait for the network."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Generator
from typing import Any, TypeVar

Result = TypeVar("Result")
# The library runs all calls at once. This only bounds how many threads wait for them.
WAITERS_MAX = 32


class Future(concurrent.futures.Future[Result]):
    """A concurrent.futures.Future that asyncio can await too."""

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()


class Waiters:
    def __init__(self) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(WAITERS_MAX, "apiary-wait")

    def submit(self, wait: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(wait())
            except Exception as error:
                future.set_exception(error)

        self._threads.submit(run)
        return future
