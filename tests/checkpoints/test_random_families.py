"""Random families of jobs give every output, the log and the lowered names that NVRTC gives in a fresh process.

`make soak-forks` runs this for long, on every release.
"""

from collections import Counter

import pytest
from differential import check, without_unused_names
from families import family

from marks import choose
from support import lines_in

FAMILIES, FAMILIES_IN_A_SOAK = 8, 100


@pytest.mark.release_full
@pytest.mark.parametrize("share", choose(range(6), test=range(3), release=[0]))
def test_random_families(make_pool, tmp_path, monkeypatch, request, share):
    monkeypatch.setenv("NVRTCPOOL_LOG", str(tmp_path / "log"))
    runs, seed = request.config.getoption("--soak"), request.config.getoption("--seed")
    for number in range(runs * FAMILIES_IN_A_SOAK // 6 or FAMILIES):
        jobs = family(name := f"{seed} {share} {number}")
        is_renamed = len({job.name for job in jobs}) > 1
        with make_pool(cache_key=name) as pool:
            try:
                check(pool, jobs, log=without_unused_names if is_renamed else str)
            except AssertionError as error:
                raise AssertionError(f"family({name!r}) with {jobs[0].options}") from error
    counts = Counter((line["method"], line["status"]) for line in lines_in(tmp_path / "log"))
    forks = {outcome: count for (method, outcome), count in counts.items() if method == "checkpoint"}
    print(f"{sum(forks.values())} of {counts.total()} jobs were forked: {forks}")
    assert sum(forks.values()) > counts.total() / 4
