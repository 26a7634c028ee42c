"""Adding up lines, in memory."""

import tracemalloc

import pytest

from nvrtcpool._joblog import cures
from nvrtcpool._joblog.reader import Line
from nvrtcpool._joblog.summary import Summary

NO_ENTRY = "no entry has this source, these flags and this NVRTC"
KEY = dict.fromkeys(("source", "headers", "flags", "names", "nvrtc"), "0")


def line(key=(), **fields):
    usual = {"time": 1, "name": "k.cu", "status": "ok", "arch": "sm_90", "miss": NO_ENTRY, "method": "plain"}
    return Line(**usual | fields, key=KEY | dict(key))


def summed(lines):
    summary = Summary()
    for each in lines:
        summary.add(each)
    return summary


def work(what, seconds):
    return [{"what": what, "time": 1, "seconds": seconds, "pool": "a", "worker": 0}]


def test_each_second_is_counted_once():
    summary = summed(
        [
            line(seconds=1, waited=10, other_work=work("checkpoint", 8), method="checkpoint"),
            line(seconds=2, other_work=work("compile", 30), name="rescued.cu", fallback=["-O0"]),
            line(seconds=2, shared=True),
            line(seconds=100, cached=True),
            line(seconds=4, status="cancelled", method=None),
        ]
    )
    assert (summary.spent, summary.spent_on_checkpoints, summary.saved, summary.waited) == (45, 8, 102, 10)
    assert (summary.hits, summary.shared, summary.fallbacks, summary.methods) == (
        1,
        1,
        1,
        {"checkpoint": 1, "plain": 1},
    )
    assert [(seconds, each.name) for seconds, each in summary.slowest] == [(32, "rescued.cu"), (4, "k.cu"), (1, "k.cu")]
    assert not summary.failures.counts


@pytest.mark.parametrize(
    ("lines", "change"),
    [
        ([line(), line({"flags": "1"})], "flags"),
        ([line(cached=True), line({"source": "1", "nvrtc": "1"})], "source, nvrtc, unless it only has the same name"),
        ([line(name="/tmp/a/k.cu"), line({"flags": "1"}, name="/tmp/b/k.cu", arch="sm_80")], "flags (sm_90 to sm_80)"),
        ([line(), line({"source": "1"}, cached=True), line({"headers": "1"})], "headers"),
        ([line(), line(miss="a.h has changed, appeared or gone")], "headers: a.h has changed, appeared or gone"),
        ([line(), line(miss="the cache is off")], "nothing, but the cache is off"),
        ([line(miss=f"{NO_ENTRY}, and its result cannot be kept"), line()], "nothing, but no result was kept"),
        ([line(), line({"cache_key": "1"})], "cache_key"),
        ([line(status="error"), line()], "nothing, but no result was kept"),
        (
            [line(), line({"flags": "1"}, cached=True), line()],
            "nothing, but its entry is gone",
        ),
        ([line(), line(cached=True), line(shared=True), line(name="other.cu"), line(kernel="other")], None),
    ],
)
def test_a_miss_is_compared_with_the_most_alike_earlier_job(lines, change):
    assert summed(lines).changes.found.counts == ({("k.cu", change): 1} if change else {})


def test_reasons_with_one_cure_count_together():
    headers = [line(miss=f"{name}.h has changed, appeared or gone") for name in "abbc"]
    changed, new = summed([*headers, *[line()] * 3]).misses.most_common()
    assert changed[:3] == (4, "b.h has changed, appeared or gone", True) and new[:3] == (3, NO_ENTRY, False)


@pytest.mark.parametrize(
    ("explanation", "reason", "cure"),
    [
        ("a.h uses the macro N: let the source include them", "a.h uses the macro N", "Let the source include them"),
        ("its checkpoint was lost: it died", "its checkpoint was lost: it died", "Remove the cause"),
        ("a header has changed", "a header has changed", "Nothing"),
        ("a.h asks whether the type T is a macro", "a.h asks whether the type T is a macro", "Remove the cause"),
        ("checkpoints are not used with -G", "checkpoints are not used with -G", "Leave the flag out"),
    ],
)
def test_an_explanation_gives_its_own_cure_if_it_has_one(explanation, reason, cure):
    found = cures.for_plain_compile(explanation)
    assert found[0] == reason and found[1].startswith(cure)


def test_memory_stays_level_however_many_things_differ():
    summary, sizes = Summary(), []
    tracemalloc.start()
    for n in range(60_000):
        text = {"miss": f"{n}.h has changed, appeared or gone", "explanation": f"{n}.h uses the macro N"}
        summary.add(line({"source": str(n)}, name=f"{n // 2}.cu", status="error", seconds=n, **text))
        if n in (35_000, 59_999):
            sizes.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0] and summary.misses.most_common()[0].jobs == 60_000
