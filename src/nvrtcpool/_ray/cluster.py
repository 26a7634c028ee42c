"""Hands jobs to one actor on each node. Ray places them, carries the calls, and says when a node is lost.

One thread owns all the state here; other threads, and Ray's callbacks, post commands to it.
"""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nvrtcpool_worker.common import files, wire

from .._base.errors import ConfigError, Error, NvrtcUnavailable, PoolClosed, WorkerStartError
from .._base.threads import new_queue
from .._model.binary import OUTPUTS, Binary
from .._model.errors import CompileError
from .._model.outcomes import Stats
from .._pool.config import PoolConfig
from .._resolve.backend import Deliver, Reply, Submission
from .._workers.queue import JobQueue
from .node import Introduction, Node, fingerprint
from .shipping import Shipment, Shipper

_log = logging.getLogger("nvrtcpool")

_SURVEY_SECONDS = 1.0  # between looks for new nodes
_RESERVE_SECONDS = 20.0  # before asking a node for fewer CPUs, as others may hold some
_NO_NODE_SECONDS = 120.0  # before waiting jobs fail for want of any node
_ANSWER_SECONDS = 10.0
_MAX_LOSSES = 3  # of one job's nodes, or of the actors started on one node
_JOBS_A_WORKER = 2  # so that a node has its next job while a result travels


@dataclass(eq=False)
class _Member:
    node_id: str
    name: str
    actor: Any
    width: int
    asked: float = field(default_factory=time.monotonic)
    ready: bool = False
    calls: dict[Submission, Any] = field(default_factory=dict)
    trees: dict[str, Any] = field(default_factory=dict)  # the call that installs each
    contents: set[bytes] = field(default_factory=set)


def _load(member: _Member) -> float:
    return len(member.calls) / member.width


class Cluster:
    def __init__(self, config: PoolConfig, deliver: Deliver) -> None:
        self.width = 1
        self.hello: wire.Hello | None = None
        self._config, self._toolkit, self._deliver = config, config.toolkit, deliver
        self._lock = threading.RLock()  # keeps a submit from slipping in behind the end of the thread
        self._thread: threading.Thread | None = None
        self._commands: queue.SimpleQueue[Callable[[], None]] = new_queue()
        self._stopped = False
        self._last_error: Error | None = None
        self._members: dict[str, _Member] = {}
        self._refused: dict[str, str] = {}
        self._node_losses: Counter[str] = Counter()
        self._unfinished: set[Submission] = set()
        self._queue: JobQueue[Submission] = JobQueue()
        self._shipper = Shipper()
        self._spawned: dict[_Member, int] = {}
        self._next_survey = 0.0
        self._last_served = time.monotonic()

    def hello_of(self, library: str) -> wire.Hello | None:
        return self.hello

    def submit(self, submission: Submission) -> None:
        with self._lock:
            if not self._stopped:
                if self._thread is None:
                    thread = threading.Thread(target=self._serve, name="nvrtcpool-ray", daemon=True)
                    thread.start()
                    self._thread = thread
                self._commands.put(partial(self._enqueue, submission))
                return
        self._deliver(submission, self._last_error or PoolClosed("the pool is closed: make a new one"))

    def cancel(self, submission: Submission) -> None:
        self._commands.put(partial(self._cancel, submission))

    def promote(self, submission: Submission, priority: int) -> None:
        self._commands.put(partial(self._queue.promote, submission, priority))

    def proceed(self, submission: Submission) -> None:
        """A cluster never asks."""

    def resume_all(self) -> None:
        """A cluster is never paused."""

    def stats(self) -> Stats:
        calls = {member: member.actor.stats.remote() for member in list(self._members.values()) if member.ready}
        workers: list[Any] = []
        for member, call in calls.items():
            with suppress(ray.exceptions.RayError):
                stats = ray.get(call, timeout=_ANSWER_SECONDS)
                workers += stats.workers
                self._spawned[member] = stats.spawned
        return Stats(workers=tuple(workers), spawned=sum(self._spawned.values()))

    def stop(self, error: Error | None = None) -> None:
        with self._lock:
            self._stopped, self._last_error = True, error
        self._commands.put(lambda: None)

    def join(self) -> None:
        with self._lock:  # which is held until the thread has been started
            thread = self._thread
        if thread:
            thread.join()

    def _serve(self) -> None:
        try:
            while not self._stopped:
                with suppress(queue.Empty):
                    self._commands.get(timeout=_SURVEY_SECONDS)()
                for _ in range(self._commands.qsize()):
                    self._commands.get()()
                if time.monotonic() >= self._next_survey:
                    self._survey()
                self._dispatch()
        except BaseException as failure:  # the cluster is gone, or we have a bug; nobody may be left waiting
            self.stop(WorkerStartError(f"the connection to Ray failed: {failure!r}"))
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        while not self._commands.empty():
            with suppress(Exception):  # Ray itself may have been shut down
                self._commands.get()()
        if self._last_error:
            for submission in list(self._unfinished):
                self._end(submission, self._last_error)
        with suppress(Exception):
            self.stats()
            members, self._members = list(self._members.values()), {}
            if ray.is_initialized() and (
                closings := [member.actor.close.remote() for member in members if member.ready]
            ):
                ray.wait(closings, num_returns=len(closings), timeout=_ANSWER_SECONDS)
            for member in members if ray.is_initialized() else ():
                ray.kill(member.actor)

    def _when_done(self, call: Any, handle: Callable[[Future[Any]], None]) -> None:
        call.future().add_done_callback(lambda done: self._commands.put(partial(handle, done)))

    # Nodes.

    def _survey(self) -> None:
        now = time.monotonic()
        self._next_survey = now + _SURVEY_SECONDS
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
        for member in list(self._members.values()):
            if member.node_id not in nodes:
                self._dismiss(member)
            elif not member.ready and member.width > 1 and now - member.asked > _RESERVE_SECONDS:
                self._dismiss(member)
                self._enlist(nodes[member.node_id], member.width // 2)
        for node_id in nodes.keys() - self._members.keys() - self._refused.keys():
            cpus = int(nodes[node_id]["Resources"]["CPU"])
            self._enlist(nodes[node_id], min(cpus, self._config.workers or cpus))

        if not self._queue or any(member.ready for member in self._members.values()):
            self._last_served = now
        elif nodes and nodes.keys() <= self._refused.keys():
            self._fail_waiting(
                NvrtcUnavailable("\n".join(["no node can be used:", *map(self._refused.__getitem__, nodes)]))
            )
        elif now - self._last_served > _NO_NODE_SECONDS:
            self._fail_waiting(WorkerStartError(f"no Ray node has had a free CPU for {_NO_NODE_SECONDS:g} s: add one"))

    def _enlist(self, node: dict[str, Any], width: int) -> None:
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = ray.remote(Node).options(num_cpus=width, scheduling_strategy=here, max_concurrency=100_000).remote()
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
        member = self._members[node["NodeID"]] = _Member(node["NodeID"], name, actor, width)
        arguments = self._toolkit.library, self._config.arguments["memory_limit"], self._config.accelerate
        self._when_done(actor.open.remote(width, *arguments), partial(self._admit, member))

    def _admit(self, member: _Member, done: Future[Introduction | Error]) -> None:
        if self._members.get(member.node_id) is not member:
            return
        if failure := done.exception():
            self._lose(member, failure)
        elif isinstance(answer := done.result(), Error):
            self._refuse(member, str(answer))
        elif answer.fingerprint != fingerprint(self._toolkit):
            version = "{}.{}".format(*answer.hello.version)
            self._refuse(
                member, f"its NVRTC {version} ({answer.library}) or its headers differ from {self._toolkit.library}"
            )
        else:
            member.ready, self.hello = True, answer.hello
            self.width = sum(each.width for each in self._members.values() if each.ready)

    def _refuse(self, member: _Member, reason: str) -> None:
        self._refused[member.node_id] = f"node {member.name} is refused: {reason}"
        _log.warning("%s", self._refused[member.node_id])
        self._next_survey = 0.0
        with suppress(ray.exceptions.RayError):
            ray.get(member.actor.close.remote(), timeout=_ANSWER_SECONDS)
        self._dismiss(member)

    def _lose(self, member: _Member, failure: BaseException) -> None:
        self._node_losses[member.node_id] += 1
        if self._node_losses[member.node_id] >= _MAX_LOSSES:
            self._refuse(member, f"its actor keeps failing (is nvrtcpool installed there?): {failure}")
        else:
            self._dismiss(member)

    def _dismiss(self, member: _Member) -> None:
        del self._members[member.node_id]
        ray.kill(member.actor)
        calls, member.calls = member.calls, {}
        for submission in calls:
            submission.false_starts += 1
            if submission.false_starts < _MAX_LOSSES:
                self._enqueue(submission)
            else:
                self._end(
                    submission,
                    WorkerStartError(
                        f"{_MAX_LOSSES} nodes were lost under {submission.job.name}, the last {member.name}"
                    ),
                )

    # Submissions.

    def _enqueue(self, submission: Submission) -> None:
        self._unfinished.add(submission)
        self._queue.add(submission)

    def _cancel(self, submission: Submission) -> None:
        self._unfinished.discard(submission)
        self._queue.withdraw(submission)
        for member in self._members.values():
            if call := member.calls.pop(submission, None):
                ray.cancel(call)

    def _dispatch(self) -> None:
        while ready := sorted((member for member in self._members.values() if member.ready), key=_load):
            if not self._queue:
                if _load(ready[0]) >= 1 or _load(ready[-1]) <= 1:
                    return
                # A job that waits on a full node, perhaps behind a hang, moves to a core that has run out of work.
                submission, call = ready[-1].calls.popitem()
                ray.cancel(call)
                self._enqueue(submission)
            if _load(ready[0]) >= _JOBS_A_WORKER:
                return
            submission = self._queue.heads()[0]
            self._queue.withdraw(submission)
            self._send(ready[0], submission)

    def _send(self, member: _Member, submission: Submission) -> None:
        request = submission.job.request
        assert isinstance(request, wire.Compile)
        submission.dispatched = True
        try:
            shipment = self._shipper.shipment(request)
        except (OSError, ConfigError) as error:
            self._end(submission, ConfigError(f"cannot collect the headers of {request.name}: {error}"))
            return
        if shipment.key not in member.trees:
            new = {digest: text for digest, text in shipment.contents.items() if digest not in member.contents}
            previous = next(reversed(member.trees.values()), None)
            member.trees[shipment.key] = member.actor.install.remote(shipment.key, shipment.tree, new, previous)
            member.contents |= new.keys()
        call = member.calls[submission] = member.actor.compile.remote(
            request._replace(headers={}),
            shipment.key,
            submission.job.timeout,
            submission.priority,
            submission.job.settings.records_paths,
            member.trees[shipment.key],
        )
        self._when_done(call, partial(self._receive, member, submission, call, shipment))

    def _receive(
        self,
        member: _Member,
        submission: Submission,
        call: Any,
        shipment: Shipment,
        done: Future[tuple[Binary | Error, bool]],
    ) -> None:
        if member.calls.get(submission) is not call:  # cancelled, or already sent elsewhere
            return
        if failure := done.exception():
            self._lose(member, failure)
            return
        outcome, in_place = done.result()
        if isinstance(outcome, Error) and not isinstance(outcome, (CompileError, ConfigError)):
            self._lose(member, outcome)
            return
        del member.calls[submission]
        if isinstance(outcome, Error):
            self._end(submission, outcome)
            return
        outputs = {kind: data for kind in OUTPUTS if (data := getattr(outcome, kind))}
        # Outputs that record the node's paths are not what a local pool gives, so they stay out of its cache.
        dependencies = shipment.dependencies if in_place or not submission.job.settings.records_paths else None
        made = outcome.log, outputs, dict(outcome.lowered_names), outcome.seconds
        paths = (path for path, digest, _ in dependencies or () if files.is_contents(digest))
        read = None if dependencies is None else tuple(paths)
        request = submission.job.request
        assert isinstance(request, wire.Compile)
        # A fallback's headers were collected anew, and may not be those on which the earlier attempts failed.
        if not request.track or (request.failed and shipment.tree.files):
            dependencies = None
        self._end(submission, wire.Result(None, *made, dependencies, outcome.method, outcome.explanation, read=read))

    def _fail_waiting(self, error: Error) -> None:
        for submission in self._queue.withdraw_all():
            self._end(submission, error)

    def _end(self, submission: Submission, reply: Reply) -> None:
        self._unfinished.remove(submission)
        self._deliver(submission, reply)
