"""A thread pool map with a bounded number of pending results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_PREFETCH_PER_THREAD = 4  # so that one slow task rarely leaves the other threads idle


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], max_threads: int | None = None
) -> Generator[Result, None, None]:
    """Yield `function(task)` in order, with a thread per core up to `max_threads`. Closing cancels the rest.

    `Executor.map` and joblib prefetch without limit, which exhausts memory when the consumer is slow.
    """
    from joblib import cpu_count

    thread_count = min(cpu_count(), max_threads or cpu_count())
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > _PREFETCH_PER_THREAD * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
