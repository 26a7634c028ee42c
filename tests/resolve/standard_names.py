"""The commonly used names of the standard headers, as sources for NVRTC and as one program for nvcc."""

import subprocess
from typing import NamedTuple

from support import case

PRELUDE = """enum { MINUS_ONE = -1 };
struct Record { char first; double values[3]; __host__ __device__ operator float() const { return 4; } };"""
VARIABLES = 'float x = one / 2.f; double d = one / 4.; int i = 3 * one; char letters[] = "text", *text = letters;'
NEVER = (99, 0)


class Use(NamedTuple):
    number: int
    header: str
    expression: str
    is_constant: bool
    since: tuple[int, int]


def _uses():
    for line in case("standard_names.txt").partition("\n\n")[2].splitlines():
        text, _, mark = line.partition(" @")
        since = NEVER if mark == "never" else tuple(map(int, (mark or "0.0").split(".")))
        if text.startswith("<"):
            header, header_since = text.strip("<>"), since
        elif text:
            yield header, text.removeprefix("= "), text.startswith("= "), max(since, header_since)


USES = [Use(number, *fields) for number, fields in enumerate(_uses())]


def source_of(uses, headers, after_includes=""):
    """Constant N is in the variable cN. The kernel writes the value and the size of each other expression."""
    constants = (
        f"constexpr auto v{n} = {text}; __constant__ auto c{n} = v{n};" for n, _, text, known, _ in uses if known
    )
    others = (
        f"{{ {VARIABLES} auto v = {text}; *o++ = v, *o++ = sizeof v; }}" for _, _, text, known, _ in uses if not known
    )
    kernel = 'extern "C" __global__ void k(double *o, int one) {', *others, "}"
    return "\n".join([*(f"#include <{each}>" for each in headers), after_includes, PRELUDE, *constants, *kernel])


def by_nvcc(nvcc, folder):
    """The bytes of each constant, and the value and size of each other expression, as the host works them out."""
    lines = [f"#include <{header}>" for header in dict.fromkeys(use.header for use in USES)]
    lines += [PRELUDE, "int main(int one, char **) {"]
    for use in USES:
        shown = 'for (int n = 0; n < sizeof v; n++) printf("%02x", ((unsigned char *)&v)[n]); puts("");'
        shown = shown if use.is_constant else 'printf("%.17g %zu\\n", double(v), sizeof v);'
        lines.append(f"{{ {VARIABLES} {'constexpr' * use.is_constant} auto v = {use.expression}; {shown} }}")
    (folder / "names.cu").write_text("\n".join([*lines, "}"]))
    subprocess.run([nvcc, "-std=c++20", "-w", f"-L{nvcc.parent.parent}/lib", "names.cu"], cwd=folder, check=True)
    printed = subprocess.check_output([folder / "a.out"], text=True).splitlines()
    return [
        bytes.fromhex(line) if use.is_constant else tuple(map(float, line.split()))
        for use, line in zip(USES, printed, strict=True)
    ]
