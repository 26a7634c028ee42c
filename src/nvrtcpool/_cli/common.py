"""The options that several commands share."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from .. import ConfigError, Pool

if TYPE_CHECKING:
    from ..ray import RayPool

Defines = Annotated[list[str] | None, Option("-D", "--define", metavar="N=V", help="Define a macro.")]
IncludeDirs = Annotated[
    list[Path] | None, Option("-I", "--include-dir", metavar="DIR", help="Search here for headers.")
]
OptionsText = Annotated[str, Option("--options", metavar="TEXT", help="Such as 'maxnreg=32,fast-math'.")]
NameExpressions = Annotated[
    list[str] | None, Option("--name-expression", metavar="EXPR", help="Instantiate a template kernel.")
]
Workers = Annotated[int | None, Option("-j", "--jobs", min=1, help="The most compiles at once. Default: the CPUs.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="The limit on each compile; 'inf' for none.")]
MemoryLimit = Annotated[str, Option(metavar="SIZE", help="For each worker, such as 4GiB; or 'auto' or 'none'.")]
Cache = Annotated[bool, Option(help="Use the binary cache.")]
Nvrtc = Annotated[Path | None, Option(metavar="PATH", help="The library. Default: NVRTC_PATH, or else it is found.")]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Compile on a Ray cluster; 'local' starts one.")]


def pool_arguments(timeout: float, memory_limit: str, cache: bool, nvrtc: Path | None) -> dict[str, Any]:
    return {
        "timeout": None if timeout == math.inf else timeout,
        "memory_limit": None if memory_limit.lower() == "none" else memory_limit,
        "cache": cache,
        "nvrtc": nvrtc,
    }


def open_pool(
    workers: int | None, timeout: float, memory_limit: str, cache: bool, nvrtc: Path | None, ray: str | None = None
) -> "Pool | RayPool":
    arguments = pool_arguments(timeout, memory_limit, cache, nvrtc)
    if ray is None:
        return Pool(workers, **arguments)
    try:
        from ..ray import RayPool
    except ImportError as error:
        raise ConfigError(str(error)) from None
    return RayPool(ray, workers=workers, **arguments)


def macros(defines: list[str] | None) -> dict[str, str | None]:
    parts = (define.partition("=") for define in defines or ())
    return {name: value if equals else None for name, equals, value in parts}


def arch_in(options: str) -> str | None:
    match = re.search(r"(?:^|,)\s*-*(?:arch|capability|gpu[-_]name)\s*=([^,]*)", options, re.IGNORECASE)
    return match[1].strip() if match else None
