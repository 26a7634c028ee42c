"""Which values of a parameter each target of make runs. pyproject.toml describes the markers."""

import pytest


def choose(values, test=None, release=()):
    """`make test` runs those in `test`, or else all. `make test-versions` runs those in `release`."""
    values = list(values)
    test = values if test is None else test
    assert all(each in values for each in test) and all(each in test for each in release)
    return [
        pytest.param(each, marks=[pytest.mark.full] * (each not in test) + [pytest.mark.release] * (each in release))
        for each in values
    ]
