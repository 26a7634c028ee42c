"""Merges a job's options with its pool's and the environment's, and says what the resulting flags mean for the pool."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from nvrtcpool_worker.common.flag_table import CACHE, LEVEL_OF_OFAST, LINK, WORKER
from nvrtcpool_worker.common.flags import Flag, parse, spell, values
from nvrtcpool_worker.common.wire import Reason

from .._base.arch import normalise
from .._base.errors import ConfigError
from . import overrides

if TYPE_CHECKING:
    from .._model.options import Options

Given: TypeAlias = "tuple[str, ...] | Options"

_LEVEL = "ptxas:opt-level"


class Settings(NamedTuple):
    """A job's merged flags, and what the pool has to know about them."""

    arch: str | None  # still "native", or None, if it is to come from the GPU
    flags: tuple[str, ...]  # without the architecture
    lane: str
    cacheable: bool
    records_paths: bool  # whether the outputs hold the working directory
    has_lines: bool  # whether they have line tables
    ptx_version: int | None
    log_level: int
    asks_for_pch: bool = False
    why_uncacheable: Reason | None = None  # if no flag is to blame


def merge(
    arch: object, job: Given, include_dirs: Sequence[str], pool: Given, pool_dirs: Sequence[str], pool_arch: str | None
) -> Settings:
    """Merges the flags of a job and of its pool. The job's win over the pool's, and the environment's over both."""
    own, shared = parse_options(job), parse_options(pool)
    shared = overruled(shared, [*own, *switched_off(job)])
    flags = [flag for flag in shared if flag.name != "include-path"] + own
    flags = overrides.apply([flag for flag in flags if flag.name != "gpu-architecture"], overrides.overrides())
    flags += _includes(include_dirs) + [flag for flag in shared if flag.name == "include-path"] + _includes(pool_dirs)
    flags, asks_for_pch = without_automatic_pch(flags)

    typed = [options for options in (job, pool) if not isinstance(options, tuple)]
    return settings_of(flags)._replace(
        arch=agreed_arch(arch, job) or pool_arch,
        ptx_version=next((options.ptx_version for options in typed if options.ptx_version), None),
        log_level=next((int(options.log_level) for options in typed if options.log_level is not None), 0),
        asks_for_pch=asks_for_pch,
    )


def read_merged(words: Iterable[str], overridden: Mapping[str, Any], *, is_link: bool) -> tuple[list[Flag], Settings]:
    """Reads flags that a server's client or a pack's builder has merged. The flags keep their architecture."""
    flags, asks_for_pch = without_automatic_pch(parse(words))
    flags = overrides.apply(flags, overridden)
    settings = settings_of([flag for flag in flags if flag.name != "gpu-architecture"])
    if is_link:
        settings = settings._replace(lane=lane(flags, LINK))
    return flags, settings._replace(asks_for_pch=asks_for_pch)


def overruled(flags: Sequence[Flag], by: Sequence[Flag]) -> list[Flag]:
    """Returns `flags` without those whose setting one of the flags in `by` decides."""
    decided = {flag.setting for flag in by if not flag.facts.adds}
    return [flag for flag in flags if flag.setting not in decided]


def contradicts(one: Flag, other: Flag) -> bool:
    """Whether one of the two flags would have to give way to the other."""
    if one.setting != other.setting or one.facts.adds or one[:2] == other[:2]:
        return False
    if one.setting == "optimization" and (one.name == _LEVEL) != (other.name == _LEVEL):
        levels = {_ptxas_level(one), _ptxas_level(other)} - {None}
        return len(levels) > 1
    return True


def _ptxas_level(flag: Flag) -> str | None:
    """The level of optimisation that a flag gives ptxas, which refuses a second flag with another level."""
    if flag.name == _LEVEL:
        return flag.value
    implied = 0 if flag.name.endswith("device-debug") else LEVEL_OF_OFAST.get(flag.value)
    return None if implied is None else str(implied)


def settings_of(flags: Sequence[Flag]) -> Settings:
    """Works out what these flags mean for the pool: the job's lane, whether it can be cached, and so on."""
    return Settings(
        arch=None,
        flags=spell(flags),
        lane=lane(flags),
        cacheable=all(CACHE in flag.facts.safe for flag in flags),
        records_paths=any(flag.facts.paths for flag in flags),
        has_lines=any(flag.facts.lines for flag in flags),
        ptx_version=None,
        log_level=0,
    )


def lane(flags: Sequence[Flag], safety: str = WORKER) -> str:
    """Names a job's lane, by its flags that change what a worker makes of later jobs. A worker serves one lane.

    A precompiled header serves only the process that made it, so all jobs that name such a header share a lane.
    """

    def is_safe(flag: Flag) -> bool:
        holds_more = flag.name.startswith("ptxas:") and "-" in flag.value  # as -Xptxas=-O3,-g does
        return safety in flag.facts.safe and not holds_more

    marks = {"pch" if flag.facts.pch else f"{flag.name}={flag.value}" for flag in flags if not is_safe(flag)}
    return " ".join(sorted(marks | {flag.name for flag in flags if flag.facts.pipeline})) if marks else "plain"


def agreed_arch(arch: object, options: Given) -> str | None:
    """The architecture that the argument and the options name, if any. Raises ConfigError if they name two."""
    named = [
        arch,
        *values(parse_options(options), "gpu-architecture"),
        None if isinstance(options, tuple) else options.arch,
    ]
    distinct = list(dict.fromkeys(normalise(name) for name in named if name is not None))
    if len(distinct) > 1:
        raise ConfigError(
            f"the architectures {' and '.join(distinct)} disagree: name one, either as arch or in the options"
        )
    return distinct[0] if distinct else None


def without_automatic_pch(flags: list[Flag]) -> tuple[list[Flag], bool]:
    """Removes `--pch`, since NVRTC's precompiled headers can change a binary's bytes. Also says if it was there."""
    explicit = any(flag.facts.pch == "file" for flag in flags)
    others = [flag for flag in flags if flag.name != "pch" and (explicit or flag.facts.pch != "setting")]
    return others, not explicit and any(flag.name == "pch" for flag in flags)


def parse_options(options: Given) -> list[Flag]:
    return parse(options if isinstance(options, tuple) else options.flags())


def _includes(folders: Iterable[str]) -> list[Flag]:
    return [Flag("include-path", folder or ".", (f"--include-path={folder or '.'}",)) for folder in folders]


def switched_off(options: Given) -> list[Flag]:
    """The flags that typed options turn off with False. No flag says "off", yet they must overrule the pool's."""
    return [] if isinstance(options, tuple) else parse(options._switched_off())
