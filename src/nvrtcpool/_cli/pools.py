"""From the command's options to a pool, and from an error to a word."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import ConfigError, Pool

if TYPE_CHECKING:
    from ..ray import RayPool


def pool_arguments(
    timeout: float, memory_limit: str, cache: bool, nvrtc: Path | None, fallback: bool
) -> dict[str, Any]:
    return {
        "timeout": None if timeout == math.inf else timeout,
        "memory_limit": None if memory_limit.lower() == "none" else memory_limit,
        "cache": cache,
        "nvrtc": nvrtc,
        "fallbacks": "auto" if fallback else (),
    }


def open_pool(
    workers: int | None,
    timeout: float,
    memory_limit: str,
    cache: bool,
    nvrtc: Path | None,
    ray: str | None = None,
    *,
    fallback: bool = False,
) -> "Pool | RayPool":
    arguments = pool_arguments(timeout, memory_limit, cache, nvrtc, fallback)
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
