import os
import random
import signal
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field

import psutil
import pytest

from nvrtcpool import CompilerCrash, CompileTimeout
from nvrtcpool._workers.scheduler import Scheduler
from support import HANG, PATIENCE, tiny


@dataclass(eq=False)
class Job:
    lane: str = "plain"
    family: bytes | None = None
    priority: int = 0
    ticket: int = 0


@dataclass(eq=False)
class Worker:
    lane: str | None = None
    holds: dict = field(default_factory=dict)


@pytest.mark.parametrize("seed", range(40))
def test_the_rules_hold_under_random_events(seed):
    chance = random.Random(seed)
    lanes, width = ["plain", "debug", "restrict"][: 1 + seed % 3], chance.randint(1, 5)
    scheduler, waiting, running = Scheduler(width), [], set()
    for _ in range(500):
        event = chance.choices(("submit", "finish", "cancel", "kill", "promote"), (8, 7, 1, 1, 1))[0]
        if event == "submit":
            waiting.append(Job(chance.choice(lanes), priority=chance.randrange(2)))
            scheduler.add(waiting[-1])
        elif event == "finish" and running:
            scheduler.release(running.pop())
        elif event == "cancel" and waiting:
            assert scheduler.withdraw(waiting.pop(chance.randrange(len(waiting))))
        elif event == "kill" and scheduler.workers:
            scheduler.remove(victim := chance.choice(scheduler.workers))
            running.discard(victim)
        elif event == "promote" and waiting:
            (job := chance.choice(waiting)).priority += 1
            scheduler.add(job)

        while step := scheduler.next_step():
            peers = [job for job in waiting if job.lane == step.job.lane and job.priority == step.job.priority]
            assert step.job.priority == max(job.priority for job in waiting) and step.job is peers[0]
            assert step.worker or not any(worker.lane == step.job.lane for worker in scheduler.idle)
            assert step.worker not in running and step.retire not in running
            worker = step.worker or Worker()
            assert worker.lane in (None, step.job.lane)
            waiting.remove(step.job)
            scheduler.remove(step.retire)
            scheduler.occupy(worker, step.job.lane)
            running.add(worker)
        assert len(running) == width or (len(running) < width and not waiting)
        assert len(scheduler.workers) <= width + len(lanes) - 1
    assert scheduler.withdraw_all() and not scheduler.waiting_by_family if waiting else not scheduler.withdraw_all()


def test_a_worker_with_the_right_header_is_preferred_but_not_waited_for():
    scheduler, holder, other = Scheduler(2), Worker("plain", {b"cub": 1}), Worker("plain")
    for worker in (holder, other):
        scheduler.release(worker)
        scheduler.add(Job(family=b"cub"))
    for expected in (holder, other):
        assert scheduler.next_step().worker is expected
        scheduler.occupy(expected, "plain")


@pytest.mark.parametrize("seed", range(6))
def test_real_workers_under_random_submit_cancel_kill_and_close(make_pool, seed):
    chance, descriptors = random.Random(seed), psutil.Process().num_fds()
    pool, futures, outcomes, kills = make_pool(3, cache=seed % 2 == 1), [], [], 0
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
