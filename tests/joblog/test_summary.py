"""Adding up lines, in memory."""

import tracemalloc

import pytest

from nvrtcpool._joblog.reader import Line
from nvrtcpool._joblog.summary import LogSummary
from nvrtcpool_worker.common.reasons import WhyMissed, WhyPlain, joined

NO_ENTRY = WhyMissed.NO_ENTRY()
KEY = dict.fromkeys(("source", "headers", "flags", "names", "nvrtc"), "0")


def line(key=(), miss=NO_ENTRY, plain=(None, None), **fields):
    usual = {"time": 1, "name": "k.cu", "status": "ok", "arch": "sm_90", "method": "plain"}
    usual |= zip(("miss_code", "miss", "plain_code", "explanation"), (*miss, *plain), strict=True)
    return Line(**usual | fields, key=KEY | dict(key))


def summed(lines):
    summary = LogSummary()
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
    assert (summary.spent, summary.spent_on_checkpoints, summary.saved_by_cache, summary.waited) == (45, 8, 102, 10)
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
        ([line(), line(miss=WhyMissed.FILE_CHANGED("a.h"))], "headers: a.h has changed, appeared or gone"),
        ([line(), line(miss=WhyMissed.CACHE_OFF())], "nothing, but the cache is off"),
        ([line(miss=joined([NO_ENTRY, WhyMissed.NOT_KEPT()])), line()], "nothing, but no result was kept"),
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


def test_reasons_with_one_code_count_together():
    headers = [line(miss=WhyMissed.FILE_CHANGED(f"{name}.h")) for name in "abbc"]
    changed, new = summed([*headers, *[line()] * 3]).misses.most_common()
    assert changed[:3] == (4, "b.h has changed, appeared or gone", True) and new[:3] == (3, NO_ENTRY.text, False)


@pytest.mark.parametrize(
    ("plain", "reason", "cure"),
    [
        (WhyPlain.MACRO_USED("a.h", "N"), "a.h uses the macro N", "Let the source include"),
        (WhyPlain.CHECKPOINT_LOST("it died"), "its checkpoint was lost: it died", "Nothing, unless it recurs"),
        (WhyPlain.HEADER_CHANGED(), "a header has changed", "Nothing"),
        (WhyPlain.FLAG("-G: include it"), "checkpoints are not used with -G: include it", "Leave the flag out"),
    ],
)
def test_a_reason_is_shown_apart_from_its_cure(plain, reason, cure):
    (found,) = summed([line(plain=plain)]).plain.most_common()
    assert found.example == reason and found.cure.startswith(cure)


@pytest.mark.parametrize("code", [None, "of_a_later_release"])
def test_a_reason_of_another_release_keeps_its_text_and_gets_no_cure(code):
    lines = [line(miss=(code, text), plain=(code, text)) for text in ("the cache is off", "b", "b")]
    for reasons in (summed(lines).misses, summed(lines).plain):
        assert reasons.most_common() == [(2, "b", False, "", None), (1, "the cache is off", False, "", None)]


def test_checkpoints_save_what_their_forks_skipped_less_what_they_cost():
    forks = [line(method="checkpoint", saved=3, other_work=work("checkpoint", 4) * (not n)) for n in range(5)]
    assert [summed(forks[:count]).saved_by_checkpoints for count in (1, 5)] == [0, 11]


@pytest.mark.parametrize("table", [WhyMissed, WhyPlain])
def test_no_reason_is_an_alias_of_another(table):
    assert [why.name for why in table] == list(table.__members__)


def test_a_packs_reason_outranks_the_caches():
    assert joined([WhyMissed.PACK_KEY("'a'"), NO_ENTRY]) == (
        "pack_key",
        f"the jobs have another cache_key: 'a'; {NO_ENTRY.text}",
    )


def test_memory_stays_level_however_many_things_differ():
    summary, sizes = LogSummary(), []
    tracemalloc.start()
    for n in range(60_000):
        text = {"miss": WhyMissed.FILE_CHANGED(f"{n}.h"), "plain": (None, f"{n}.h uses the macro N")}
        summary.add(line({"source": str(n)}, name=f"{n // 2}.cu", status="error", seconds=n, **text))
        if n in (35_000, 59_999):
            sizes.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0] and summary.misses.most_common()[0].jobs == 60_000
