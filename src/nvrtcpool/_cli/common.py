"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Defines = Annotated[list[str] | None, Option("-D", "--define", metavar="N=V", help="Define a macro.")]
IncludeDirs = Annotated[
    list[Path] | None, Option("-I", "--include-dir", metavar="DIR", help="Search here for headers.")
]
OptionsText = Annotated[list[str] | None, Option("--options", metavar="TEXT", help="Such as 'maxnreg=32,fast-math'.")]
NameExpressions = Annotated[
    list[str] | None, Option("--name-expression", metavar="EXPR", help="Instantiate a template kernel.")
]
Workers = Annotated[int | None, Option("-j", "--jobs", min=1, help="The most compiles at once. Default: the CPUs.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="The limit on each compile; 'inf' for none.")]
MemoryLimit = Annotated[str, Option(metavar="SIZE", help="For each worker, such as 4GiB; or 'auto' or 'none'.")]
Cache = Annotated[bool, Option(help="Use the binary cache.")]
Nvrtc = Annotated[Path | None, Option(metavar="PATH", help="The library. Default: NVRTC_PATH, or else it is found.")]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Compile on a Ray cluster; 'local' starts one.")]
StdHeaders = Annotated[bool, Option("--std-headers", help="Supply <stdint.h>, <utility> and the like.")]
Fallback = Annotated[bool, Option("--fallback", help="Try lower optimisation if NVRTC dies on a job.")]
BundleFile = Annotated[Path, Argument(metavar="BUNDLE", help="A file from error.save(), compile or a sweep.")]
OwnTimeout = Annotated[float | None, Option("--timeout", metavar="SECONDS", help="Default: the job's own.")]
