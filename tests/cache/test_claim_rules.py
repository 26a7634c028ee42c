"""The rules of claims, in memory. tests/pool/test_claims.py has real processes."""

from types import SimpleNamespace

import pytest

from nvrtcpool._cache.claims import Claims, EntryClaim, Verdict
from nvrtcpool._cache.table import Absence

GO, WAIT, STORED = Verdict


class Locks:
    def __init__(self, file):
        self.file = file

    def lock(self, start, length):
        if granted := self.file.get(start, (self,))[0] is self:
            self.file[start] = self, length
        return granted

    def unlock(self, start, _):
        del self.file[start]

    def length(self, start):
        return self.file.get(start, (None, 0))[1]


@pytest.fixture
def stored():
    return set()


@pytest.fixture
def process(stored):
    """Each has a claim for the same key."""
    file, table = {}, SimpleNamespace(is_stale=lambda miss: miss.key in stored)
    return lambda timeout=300: (Claims(table, Locks(file)), EntryClaim(Absence("ab" * 32, "", {}), timeout))


def waits(ours, theirs):
    return theirs[0].take(theirs[1], 0) is GO and ours[0].take(ours[1], 0) is WAIT


def test_a_job_waits_for_a_holder_that_beats_and_then_takes_its_result(process, stored):
    (claims, claim), (holder, held) = ours, theirs = process(), process()
    assert waits(ours, theirs)
    for now in range(1, 20):
        holder.beat(now / 2)
        assert claims.check(claim, now / 2) is WAIT
    stored.add(held.absence.key)
    holder.release(held)
    assert claims.check(claim, 10) is STORED


def test_a_holder_that_ends_without_a_result_is_replaced_at_once(process):
    (claims, claim), (holder, held) = ours, theirs = process(), process()
    assert waits(ours, theirs)
    holder.release(held)
    assert claims.check(claim, 0.002) is GO and claims.take(claim, 0.002) is GO
    assert claims.held == {claim} and holder.take(held, 0.002) is WAIT


def test_of_two_that_wait_for_a_stalled_holder_one_compiles(process):
    stalled, *waiting = process(), process(), process()
    for claims, claim in waiting:
        assert waits((claims, claim), stalled)
        assert [claims.check(claim, now) for now in (0.1, 1.0, 1.2)] == [WAIT, WAIT, GO]
    assert [claims.take(claim, 1.2) for claims, claim in waiting] == [GO, WAIT]


def test_a_job_stops_waiting_after_two_failed_holders(process):
    (claims, claim), (holder, held) = ours, theirs = process(), process()
    for _ in range(2):
        assert waits(ours, theirs)
        holder.release(held)
        assert claims.check(claim, 0.1) is GO
    assert holder.take(held, 0.1) is GO and claims.take(claim, 0.1) is GO and not claims.held


def test_a_job_stops_waiting_after_its_own_time_out(process):
    claims, claim = ours = process(timeout=0.3)
    assert waits(ours, process())
    assert [claims.check(claim, now) for now in (0.2, 0.3)] == [WAIT, GO] and claims.take(claim, 0.3) is GO


def test_an_entry_that_was_written_since_the_miss_is_not_compiled(process, stored):
    claims, claim = process()
    stored.add(claim.absence.key)
    assert claims.take(claim, 0) is STORED
