import os
import random
import signal
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import pytest

from marks import choose
from nvrtcpool import CompilerCrash, CompileTimeout
from nvrtcpool._workers.queue import JobQueue
from nvrtcpool._workers.scheduler import Scheduler
from nvrtcpool._workers.submission import Lane
from support import HANG, PATIENCE, tiny


@dataclass(eq=False)
class Job:
    lane: Lane
    priority: int = 0
    ticket: int = 0
    job = SimpleNamespace(client=0)


@dataclass(eq=False)
class Worker:
    lane: Lane = Lane("a")


@pytest.mark.parametrize("seed", range(40))
def test_the_rules_hold_under_random_events(seed):
    chance = random.Random(seed)
    lanes, width = [Lane("a", "plain"), Lane("a", "debug"), Lane("b", "plain")][: 1 + seed % 3], chance.randint(1, 5)
    scheduler, waiting, running = Scheduler(width, JobQueue()), [], set()
    for _ in range(500):
        event = chance.choices(("submit", "finish", "cancel", "kill", "promote"), (8, 7, 1, 1, 1))[0]
        if event == "submit":
            waiting.append(Job(chance.choice(lanes), priority=chance.randrange(2)))
            scheduler.queue.add(waiting[-1])
        elif event == "finish" and running:
            scheduler.release(running.pop())
        elif event == "cancel" and waiting:
            scheduler.queue.withdraw(waiting.pop(chance.randrange(len(waiting))))
        elif event == "kill" and scheduler.workers:
            scheduler.remove(victim := chance.choice(scheduler.workers))
            running.discard(victim)
        elif event == "promote" and waiting:
            (job := chance.choice(waiting)).priority += 1
            scheduler.queue.add(job)

        while step := scheduler.next_step():
            chosen, opening = step
            peers = [job for job in waiting if job.lane == chosen.lane and job.priority == chosen.priority]
            assert chosen.priority == max(job.priority for job in waiting) and chosen is peers[0]
            assert opening.worker or not any(worker.lane == chosen.lane for worker in scheduler.idle)
            assert opening.worker not in running and opening.retire not in running
            worker = opening.worker or Worker(Lane(chosen.lane.library))
            assert worker.lane in (Lane(chosen.lane.library), chosen.lane)
            waiting.remove(chosen)
            scheduler.remove(opening.retire)
            scheduler.occupy(worker, chosen.lane)
            running.add(worker)
        assert len(running) == width or (len(running) < width and not waiting)
        assert len(scheduler.workers) <= width + len(lanes) - 1
    assert set(scheduler.queue) == set(waiting)


@pytest.mark.parametrize("seed", choose(range(6), test=[0, 2]))
def test_real_workers_under_random_submit_cancel_kill_and_close(make_pool, seed):
    chance, descriptors = random.Random(seed), psutil.Process().num_fds()
    pool, futures, outcomes, kills = make_pool(3, cache=seed > 1), [], [], 0
    for number in range(90):
        event = chance.choices(("submit", "hang", "cancel", "kill", "wait"), (10, 1, 3, 1, 3))[0]
        if event in ("submit", "hang"):
            fields = {"tag": number % 30, "priority": chance.randrange(3), "options": chance.choice(([], [], ["-G"]))}
            futures.append(
                pool.submit(tiny(number % 30), **fields) if event == "submit" else pool.submit(HANG, timeout=0.1)
            )
            futures[-1].watch(outcomes.append)
        elif event == "cancel" and futures:
            chance.choice(futures[-6:]).cancel()
        elif event == "kill":
            with suppress(IndexError, ProcessLookupError):
                os.kill(chance.choice(pool.stats().workers).pid, signal.SIGKILL)
                kills += 1
        else:
            wait(futures[-3:], PATIENCE, "FIRST_COMPLETED")
    pool.close(cancel=seed % 3 == 0)

    assert sorted(map(id, outcomes)) == sorted(map(id, futures))
    for future in futures:
        if future.cancelled():
            continue
        if isinstance(error := future.exception(), CompilerCrash):
            assert error.signal == signal.SIGKILL
        elif future.job.source == HANG:
            assert isinstance(error, CompileTimeout)
        else:
            assert list(future.result().kernels) == [f"k{future.job.tag}"]
    assert pool.stats().crashes <= kills
    assert psutil.Process().num_fds() == descriptors
