"""A function over a stream of items on all cores, with the results in order and only a few items in memory.

The workers are forked, so they have the function and its tokenizer already, and the user's script needs no
`if __name__ == "__main__"`. Where forking is not safe, all the work is done here.
"""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_DONE_HERE = 4  # items, before workers are worth their start
_in_a_worker: dict[str, Callable[[Any], Any]] = {}


def count_workers() -> int:
    """The ranks of one machine share its cores."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
    items, count = iter(items), count_workers()
    yield from map(function, itertools.islice(items, _DONE_HERE if count > 1 else None))
    first = list(itertools.islice(items, 1))
    if not first:
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function,))
    waiting: deque[Future[Result]] = deque()
    gc.freeze()  # a collection writes to every object, which would give each process its own copy of the shared memory
    try:
        for item in itertools.chain(first, items):
            waiting.append(pool.submit(_work, item))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        gc.unfreeze()


def _start_worker(function: Callable[[Any], Any]) -> None:
    _in_a_worker["function"] = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads have stayed in the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        signal.raise_signal(signal.SIGKILL)


def _work(item: object) -> Any:
    return _in_a_worker["function"](item)
