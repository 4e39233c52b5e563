import threading
import weakref

import pytest

from pidnet_deploy.core.workers import ThreadPool, Workers
from tests.support import python


def test_every_part_runs_once_when_the_pool_is_busy():
    workers, done = Workers(3), []
    workers.run(lambda outer, _: workers.run(lambda inner, _: done.append((outer, inner))))
    assert sorted(done) == [(outer, inner) for outer in range(3) for inner in range(3)]


def test_parts_run_at_once_and_an_error_reaches_the_caller():
    barrier = threading.Barrier(3, timeout=30)

    def part(index, parts):
        barrier.wait()
        return 1 / (parts - 1 - index)

    with pytest.raises(ZeroDivisionError):
        Workers(3).run(part)


def test_a_cancelled_task_never_runs_and_a_closed_pool_still_works():
    pool, gate, done = ThreadPool(1), threading.Event(), []
    pool.submit(gate.wait)
    pool.submit(done.append, "cancelled").cancel()
    queued = pool.submit(done.append, "queued")
    gate.set()
    queued.wait()
    pool.close()
    assert pool.submit(threading.get_ident).wait() == threading.get_ident()
    assert done == ["queued"]


def test_a_pool_that_is_dropped_ends_its_threads():
    pool, local, ended = ThreadPool(1), threading.local(), threading.Event()

    def watch_this_thread():
        local.token = token = set()
        weakref.finalize(token, ended.set)

    pool.submit(watch_this_thread).wait()
    del pool
    assert ended.wait(30)


def test_exit_waits_for_a_call_whose_pool_was_closed_and_dropped():
    code = """
import threading, time
from pidnet_deploy.core.workers import ThreadPool
pool, started = ThreadPool(1), threading.Event()
pool.submit(lambda: (started.set(), time.sleep(0.3), print("finished")))
started.wait()
pool.close()
del pool
"""
    assert python(code).stdout == "finished\n"
