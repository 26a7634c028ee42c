"""What a library's author relies on: the version, one type for all pools, and keywords that a type checker knows."""

import dataclasses
import inspect
import typing
from importlib import metadata

import pytest

import nvrtcpool
from nvrtcpool import CompileError, Job
from nvrtcpool._model.job import JobFields
from nvrtcpool._server.client import JobDefaults
from support import tiny


def test_the_version_is_that_of_the_installed_package():
    assert nvrtcpool.__version__ == metadata.version("nvrtcpool")


def test_an_outcome_returns_its_binary_or_raises_its_error(pool):
    good, bad = pool.map([tiny(0), "nonsense"])
    assert isinstance(pool, nvrtcpool.BasePool) and good.result() is good.binary
    with pytest.raises(CompileError) as raised:
        bad.result()
    assert raised.value is bad.error


def test_the_typed_keywords_are_the_real_ones():
    assert [field.name for field in dataclasses.fields(Job)] == ["source", *JobFields.__annotations__]
    parameters = inspect.signature(nvrtcpool.Pool).parameters
    assert all(parameters[name].annotation == kind for name, kind in JobDefaults.__annotations__.items())


def test_the_annotations_can_be_evaluated():
    methods = (getattr(nvrtcpool.Pool, name) for name in ("__init__", "compile", "submit", "acompile", "map", "link"))
    assert all(map(typing.get_type_hints, (*methods, nvrtcpool.compile, nvrtcpool.connect, Job.from_file)))
