"""Hands jobs to one actor on each node. Ray places the actors, carries the calls, and says when a node is lost."""

import dataclasses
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

from nvrtcpool_worker.common import wire

from .._base.errors import ConfigError, Error, NvrtcUnavailable, WorkerStartError
from .._base.threads import log
from .._model.outcomes import Stats
from .._pool.config import PoolConfig
from .._workers.backend import Backend
from .._workers.submission import QUEUED, RUNNING, Submission
from .node import Introduction, Node, NodeReply, files_unavailable, fingerprint
from .shipping import Shipment, Shipper, as_found_here

_REFRESH_SECONDS = 1.0  # between looks for new nodes
_RESERVE_SECONDS = 20.0  # before asking a node for fewer CPUs, since other actors may hold some
_NO_NODE_SECONDS = 120.0  # before waiting jobs fail for want of any node
_ANSWER_SECONDS = 10.0
_MAX_LOSSES = 3  # of one job's nodes, or of the actors started on one node
_JOBS_A_WORKER = 2  # so that a node has its next job while a result travels


@dataclass(eq=False)
class _Member:
    """The actor on one node, as the cluster sees it: the jobs that it has, and the files that it has been sent."""

    node_id: str
    name: str
    actor: Any
    width: int
    since: float = field(default_factory=time.monotonic)
    ready: bool = False
    calls: dict[Submission, Any] = field(default_factory=dict)
    trees: dict[str, Any] = field(default_factory=dict)  # by key, the call that installs the tree
    contents: set[bytes] = field(default_factory=set)

    @property
    def load(self) -> float:
        """Its unfinished jobs for each of its workers."""
        return len(self.calls) / self.width


class Cluster(Backend):
    """The backend of a `RayPool`. It keeps an actor on each node, and sends each job to the least loaded actor."""

    name = "ray"
    watches_descriptors = False

    def __init__(self, config: PoolConfig) -> None:
        super().__init__(1)
        self._config, self._toolkit = config, config.resolver.toolkit
        self._members: dict[str, _Member] = {}
        self._refused: dict[str, str] = {}
        self._node_losses: Counter[str] = Counter()
        self._shipper = Shipper()
        self._spawned: dict[_Member, int] = {}  # the only state that `stats` changes, on its caller's thread
        self._next_refresh = 0.0
        self._last_served = time.monotonic()

    def stats(self) -> Stats:
        workers: list[Any] = []
        for member, call in [(member, member.actor.stats.remote()) for member in self._ready()]:
            with suppress(ray.exceptions.RayError):
                stats = ray.get(call, timeout=_ANSWER_SECONDS)
                workers += stats.workers
                self._spawned[member] = stats.spawned
        return Stats(workers=tuple(workers), spawned=sum(list(self._spawned.values())))

    def _ready(self) -> list[_Member]:
        return [member for member in list(self._members.values()) if member.ready]

    def _step(self) -> float:
        if not self._stopping:
            if time.monotonic() >= self._next_refresh:
                self._refresh_nodes()
            self._dispatch()
        self.jobs.deliver()
        return max(self._next_refresh - time.monotonic(), 0)

    def _failure(self, exception: BaseException) -> Error:
        return WorkerStartError(f"the connection to Ray failed: {exception!r}")

    def _finish(self) -> None:
        super()._finish()
        with suppress(Exception):  # Ray itself may have been shut down
            self.stats()
            members, ready, self._members = list(self._members.values()), self._ready(), {}
            if ray.is_initialized() and (closings := [member.actor.close.remote() for member in ready]):
                ray.wait(closings, num_returns=len(closings), timeout=_ANSWER_SECONDS)
            for member in members if ray.is_initialized() else ():
                ray.kill(member.actor)

    def _when_done(self, call: Any, handle: Callable[[Future[Any]], None]) -> None:
        """Has this backend's thread call `handle` once the Ray call has ended."""
        call.future().add_done_callback(lambda done: self.post(partial(handle, done)))

    # Nodes.

    def _refresh_nodes(self) -> None:
        """Starts actors on new nodes, and removes those of nodes that have gone.

        An actor that has waited too long for its CPUs is replaced with one that asks for half as many. The queued jobs
        fail if every node is refused, or if none has been ready for a long time.
        """
        now = time.monotonic()
        self._next_refresh = now + _REFRESH_SECONDS
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
        for member in list(self._members.values()):
            if member.node_id not in nodes:
                self._remove_actor(member)
            elif not member.ready and member.width > 1 and now - member.since > _RESERVE_SECONDS:
                self._remove_actor(member)
                self._start_actor(nodes[member.node_id], member.width // 2)
        for node_id in nodes.keys() - self._members.keys() - self._refused.keys():
            cpus = int(nodes[node_id]["Resources"]["CPU"])
            self._start_actor(nodes[node_id], min(cpus, self._config.workers or cpus))

        error: Error | None = None
        if not self.jobs.queue or self._ready():
            self._last_served = now
        elif nodes and nodes.keys() <= self._refused.keys():
            error = NvrtcUnavailable("\n".join(["no node can be used:", *map(self._refused.__getitem__, nodes)]))
        elif now - self._last_served > _NO_NODE_SECONDS:
            error = WorkerStartError(f"no Ray node has had a free CPU for {_NO_NODE_SECONDS:g} s: add one")
        if error:
            for submission in self.jobs.queue:
                self.jobs.end(submission, error)

    def _start_actor(self, node: dict[str, Any], width: int) -> None:
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = ray.remote(Node).options(num_cpus=width, scheduling_strategy=here, max_concurrency=100_000).remote()
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"
        member = self._members[node["NodeID"]] = _Member(node["NodeID"], name, actor, width)
        opening = actor.open.remote(width, self._toolkit.library, self._config.arguments["memory_limit"])
        self._when_done(opening, partial(self._admit, member))

    def _admit(self, member: _Member, done: Future[Introduction | Error]) -> None:
        """Puts a new actor in service, if it has started and has the same NVRTC and headers as we have."""
        if self._members.get(member.node_id) is not member:
            return
        if failure := done.exception():
            self._on_actor_failure(member, failure)
        elif isinstance(answer := done.result(), Error):
            self._refuse(member, str(answer))
        elif answer.fingerprint != fingerprint(self._toolkit):
            theirs = "NVRTC {}.{} ({})".format(*answer.hello.version, answer.library)
            self._refuse(member, f"its {theirs} or its headers differ from {self._toolkit.library}")
        else:
            member.ready, self.hellos[self._toolkit.library] = True, answer.hello
            self.width = sum(member.width for member in self._ready())

    def _refuse(self, member: _Member, reason: str) -> None:
        """Stops using a node for good, and logs why."""
        self._refused[member.node_id] = f"node {member.name} is refused: {reason}"
        log.warning("%s", self._refused[member.node_id])
        self._next_refresh = 0.0
        with suppress(ray.exceptions.RayError):
            ray.get(member.actor.close.remote(), timeout=_ANSWER_SECONDS)
        self._remove_actor(member)

    def _on_actor_failure(self, member: _Member, failure: BaseException) -> None:
        """Removes an actor that has failed. Its node gets another, unless its actors have failed too often."""
        self._node_losses[member.node_id] += 1
        if self._node_losses[member.node_id] >= _MAX_LOSSES:
            self._refuse(member, f"its actor keeps failing (is nvrtcpool installed there?): {failure}")
        else:
            self._remove_actor(member)

    def _remove_actor(self, member: _Member) -> None:
        """Kills an actor, and queues its jobs again. A job that has lost too many nodes fails."""
        del self._members[member.node_id]
        ray.kill(member.actor)
        calls, member.calls = member.calls, {}
        for submission in calls:
            submission.false_starts += 1
            if submission.false_starts < _MAX_LOSSES:
                self.jobs.move(submission, QUEUED)
            else:
                message = f"{_MAX_LOSSES} nodes were lost under {submission.job.name}, the last {member.name}"
                self.jobs.end(submission, WorkerStartError(message))

    # Jobs.

    def _accept(self, submission: Submission) -> None:
        super()._accept(submission)
        if isinstance(submission.job.request, wire.Link):
            self.jobs.end(submission, ConfigError("a RayPool cannot run a Link: give it to a Pool, or to a server"))

    def _withdraw(self, submission: Submission) -> None:
        member = submission.at
        super()._withdraw(submission)
        if isinstance(member, _Member):
            with suppress(Exception):  # Ray itself may have been shut down
                ray.cancel(member.calls.pop(submission))

    def _dispatch(self) -> None:
        """Sends queued jobs to the least loaded actors, until every actor is full or the queue is empty."""
        while ready := sorted(self._ready(), key=lambda member: member.load):
            if not self.jobs.queue:
                if ready[0].load >= 1 or ready[-1].load <= 1:
                    return
                # A job that waits on a full node, perhaps behind a hang, moves to a core that has run out of work.
                submission, call = ready[-1].calls.popitem()
                ray.cancel(call)
                self.jobs.move(submission, QUEUED)
            if ready[0].load >= _JOBS_A_WORKER:
                return
            self._send(ready[0], self.jobs.queue.heads()[0])

    def _send(self, member: _Member, submission: Submission) -> None:
        """Sends a job to an actor, after any of the job's files that the actor lacks."""
        request = submission.job.request
        assert isinstance(request, wire.Compile)
        self.jobs.move(submission, RUNNING, member)
        try:
            shipment = self._shipper.shipment(request)
        except (OSError, ConfigError) as error:
            self.jobs.end(submission, files_unavailable(f"cannot collect the headers of {request.name}: {error}"))
            return
        if shipment.key not in member.trees:
            new = {digest: text for digest, text in shipment.contents.items() if digest not in member.contents}
            previous = next(reversed(member.trees.values()), None)
            member.trees[shipment.key] = member.actor.install.remote(shipment.key, shipment.inventory, new, previous)
            member.contents |= new.keys()
        without_headers = dataclasses.replace(submission.job, request=request._replace(headers={}, failed=()))
        call = member.calls[submission] = member.actor.compile.remote(
            without_headers, shipment.key, submission.priority, member.trees[shipment.key]
        )
        self._when_done(call, partial(self._on_reply, member, submission, call, shipment))

    def _on_reply(
        self, member: _Member, submission: Submission, call: Any, shipment: Shipment, done: Future[NodeReply]
    ) -> None:
        """Ends a job with its node's reply, or queues it again if the node lacked a file, failed or is refused."""
        if member.calls.get(submission) is not call:  # cancelled, or already sent elsewhere
            return
        reply, spans, wanted = (failure, (), None) if (failure := done.exception()) else done.result()
        if isinstance(reply, BaseException):
            self._on_actor_failure(member, reply)
            return
        submission.account.spans += spans
        if isinstance(reply, wire.Result):
            reply, difference = as_found_here(reply, submission.job)
            if difference:
                self._refuse(member, f"its toolkit's copy of {difference} differs")  # which queues its jobs again
                return
        del member.calls[submission]
        if wanted and self._shipper.add_file(shipment, wanted):
            self.jobs.move(submission, QUEUED)
        else:
            self.jobs.end(submission, reply)
