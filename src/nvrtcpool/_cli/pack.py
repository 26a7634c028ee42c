"""`nvrtcpool pack`."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .. import ConfigError, Job, Options
from .._pack.building import Built, Failure, build
from .._pack.contents import is_pack
from .._pack.format import Pack
from .._pack.jobs import PackedJob
from .._pack.rebuild import doubts
from .._pack.tasks import Task, checked_archs, tasks_for
from .._resolve import overrides
from . import shared
from .pack_list import list_packs
from .parser import Parser
from .terminal import JOB_FAILED, complain, count_of, progress, say


def _read(parser: Parser, words: Sequence[str]) -> Namespace:
    """Declares the arguments of `pack`, and reads them."""
    parser.operand("inputs", "INPUT", "Packs and CUDA C++ sources.", nargs="+")
    parser.option("--arch", "A[,A]", "Default: each job's own, and for a source the first GPU's.", repeated=True)
    parser.option("-o", "FILE", "The pack to write.", type=Path, dest="output")
    parser.switch("--list", "Show what the packs hold, and compile nothing.")
    parser.switch("--json", "With --list, print one JSON object.")
    shared.add_options(parser, *shared.SOURCE, *shared.POOL, "log", "ray")
    return parser.read(words)


def pack(parser: Parser, words: Sequence[str]) -> int:
    """Builds one pack from sources and from the jobs of other packs, or with --list prints what packs hold."""
    given = _read(parser, words)
    inputs, output, arch, only_list = given.inputs, given.output, given.arch, given.list
    if only_list == (output is not None) or (only_list and arch):
        raise ConfigError("give either -o FILE, to build a pack, or --list alone")
    if given.json and not only_list:
        raise ConfigError("--json goes with --list")
    sources = [] if only_list else [path for path in inputs if not is_pack(path)]
    packs = {path: Pack(str(path)).jobs() for path in inputs if path not in sources}
    if output is None:
        list_packs(packs, as_json=given.json)
        return 0
    places = shared.places_of(given)
    places.reads("a source", *sources)
    places.writes("the pack", output)  # which may be one of the packs that are read
    if output == Path("-"):
        raise ConfigError("a pack cannot go to standard output: name a file")
    if sources and not (arch or shared.arch_in(",".join(given.options))):
        checked_archs(["native"])  # fails before the compiles if there is no GPU
    archs = checked_archs(shared.listed(arch) or None)
    tasks = tasks_for([*_jobs_of(sources, given), *(job for jobs in packs.values() for job in jobs)], archs)

    with shared.open_pool(given) as pool, progress(len(tasks)) as advance:

        def report(task: Task, failure: Failure | None) -> None:
            if failure:
                complain(f"left out {task}: {failure}")
            advance("failed" if failure else "ok")

        is_input = output.resolve() in map(Path.resolve, packs)
        built = build(pool._config, pool._engine(), tasks, output, is_input=is_input, on_end=report)
    if built.is_written:
        _warn_of_misses(packs, built, tasks)
        left_out = f", and {len(built.failures):,} left out" if built.failures else ""
        say(f"{output}: {count_of(len(built.items), 'job')}{left_out}")
    else:
        complain(f"{output} is left as it was, since it would lose jobs")
    return JOB_FAILED if built.failures else 0


def _jobs_of(sources: list[Path], given: Namespace) -> list[Job]:
    """A job for each source. The options for sources are refused if every input is a pack."""
    if not sources and (named := [name for name in (*shared.SOURCE, "std_headers") if getattr(given, name)]):
        flag = shared.flag_of(named[0])
        raise ConfigError(f"{flag} is for sources, and there is none: a pack's jobs keep their own flags")
    text = ",".join(given.options)
    options = Options.parse(text, shared.arch_in(text) or "native")
    return [Job.from_file(path, options=options, **shared.job_fields(given)) for path in sources]


def _warn_of_misses(packs: dict[Path, list[PackedJob]], built: Built, tasks: list[Task]) -> None:
    """Says why the new pack may not serve the program for which the old packs were made."""
    built_with = {item.job.made_with for item in built.items}
    for path, jobs in packs.items():
        if built_with and (others := {job.made_with for job in jobs} - built_with):
            complain(
                f"{path} was made with {', '.join(sorted(others))}. The new pack serves only programs that load "
                f"{' and '.join(sorted(built_with))}, unless they match it as 'compatible': to build for another "
                "library, give --nvrtc"
            )
        trees = {(job.tree, job.request.directory) for job in jobs}
        if edited := sorted({file for tree, directory in trees for file in tree.edited(directory)}):
            headers = f"{edited[0]} and other headers" if len(edited) > 1 else edited[0]
            complain(
                f"{headers} changed after {path} was made. The new pack "
                "has the old text, and serves only that: to use the new text, record or pack the jobs again"
            )
    if packs and (names := " and ".join(map(overrides.variable, overrides.overrides()))):
        complain(f"{names} changed the jobs' flags for good, so the new pack serves only programs with that setting")
    tasks_by_doubt: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        for reason in doubts(task.origin, task.arch) if isinstance(task.origin, PackedJob) else ():
            tasks_by_doubt[reason].append(task)
    for reason, some in tasks_by_doubt.items():
        archs = ", ".join(sorted({str(task.arch) for task in some}))
        complain(
            f"{count_of(len(some), 'job')} for {archs}, such as {some[0].name}, may be of no use: {reason}. "
            "If so, they cannot hit: record the program on such a GPU"
        )
