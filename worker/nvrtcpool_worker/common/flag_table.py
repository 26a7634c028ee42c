"""All that we know about each flag of NVRTC, ptxas and nvJitLink.

A row has what the flag is safe for, its value, its long name, its short spelling if that is not `-NAME`, and notes. A
row for NAME=VALUE replaces the row for NAME when the flag has that value.

Safe for (a dot means that it is not known to be):

W  a shared worker: it changes nothing in later compiles. -G, --restrict and --Ofast-compile=max are known to.
C  a checkpoint that sweeps macros or names, which adds lines and macros. The outputs of -G and -dlto count those.
M  --minimal. The outputs of -rdc and -G are known to differ under it.
K  keeping in the cache, and any other checkpoint: it touches no file but those that a result's dependencies list.
L  a shared worker, in a link. nvJitLink is another library, with its own state.
R  a replay or a rebuild: it touches no file, so it may come from a stranger's bundle or pack.

The value is `-` for none, a `bool`, a `word`, `free` text, or the `flags` of an inner tool. `Facts` explains the notes.
"""

from typing import NamedTuple

WORKER, SWEEP, MINIMAL, CACHE, LINK, REPLAY = "WCMKLR"

# The values of the floating-point flags that a job does not give, without and with --use_fast_math.
DEFAULT_MATH = {"ftz": "false", "prec-div": "true", "prec-sqrt": "true", "fmad": "true"}
FAST_MATH = {"ftz": "true", "prec-div": "false", "prec-sqrt": "false", "fmad": "true"}

TO_PTXAS = "--ptxas-options="  # passes the flag after it on to ptxas
LEVEL_OF_OFAST = {"min": 1, "mid": 1, "max": 0}  # the level that --Ofast-compile gives ptxas


class Facts(NamedTuple):
    safe: str
    value: str = "-"
    short: str = ""
    since: str = "0"  # the first release that takes it, found by trying them all from 12.0 on
    sets: str = ""  # flags that set the same thing displace each other; by default, it sets its own name
    adds: bool = False  # it adds up, and so displaces nothing
    lines: bool = False  # the outputs have line tables
    errors: bool = False  # it makes errors of warnings
    paths: bool = False  # the outputs hold the working directory
    pipeline: bool = False  # beside -G it chooses another pipeline, which an earlier job's flags could have altered
    pch: str = ""  # it names a precompiled header's "file", or is a "setting" of precompiled headers
    writes: str = ""  # the file that it writes, with {} for the value
    link: str = ""  # nvJitLink's word for it, with {} for the value
    ptxas: str = ""  # what NVRTC hands on to ptxas for it
    # A link takes its inputs' flags for nvJitLink and for ptxas, and refuses inputs that disagree on one. But:
    baked: bool = False  # PTX holds its effect, so only inputs that are LTO IR have to agree on it
    optional: bool = False  # no input depends on it, so the link does without it if they disagree
    local: bool = False  # it speaks only of the compile that has it, and the link never takes it


_NVRTC = """
WCMKLR word  gpu-architecture -arch
WC.K.R -     device-c -dc                      sets=rdc ptxas=--compile-only
WC.K.R -     device-w -dw                      sets=rdc
WC.K.R bool  relocatable-device-code -rdc      sets=rdc
WC.K.R bool  relocatable-device-code=true      sets=rdc ptxas=--compile-only
WC.K.R -     extensible-whole-program -ewp
...K.R -     tile-preview
...K.R -     enable-tile                       since=13.3 paths
...K.R -     tile-only                         paths
...K.R -     simt-only
...K.R -     default-tile
...K.R -     diagnose-implicit-tile-var
...K.R -     device-debug -G  sets=optimization lines paths link=-g ptxas=--device-debug baked
WCMKLR -     generate-line-info -lineinfo  sets=lineinfo lines paths link=-lineinfo ptxas=--generate-line-info optional
WC.K.R word  dopt                              pipeline
.CMK.R word  Ofast-compile -Ofc                since=12.5 sets=optimization link=-Ofc={} ptxas=--Ofast-compile={}
WCMK.R word  Ofast-compile=0                   since=12.5 sets=optimization ptxas=--Ofast-compile={}
WCMK.R word  Ofast-compile=min                 since=12.5 sets=optimization link=-Ofc={} ptxas=--Ofast-compile={}
...K.R flags ptxas-options -Xptxas
WCMKLR word  maxrregcount                      link=-maxrregcount={} ptxas=--maxrregcount={}
WCMKLR bool  ftz                               link=-ftz={} baked
WCMKLR bool  prec-sqrt                         link=-prec-sqrt={} baked
WCMKLR bool  prec-div                          link=-prec-div={} baked
WCMK.R bool  fmad                              link=-fma={} ptxas=--fmad={} baked
...K.R -     fno-signed-zeros
...K.R -     ffinite-math-only
WCMK.R -     use_fast_math
WCMK.R -     extra-device-vectorization
...K.R bool  modify-stack-limit
W..K.R -     dlink-time-opt -dlto              paths pipeline link=-lto local
...K.R -     gen-opt-lto                       paths
...K.R -     optix-ir                          paths
WC.K.R word  jump-table-density -jtd           since=12.3 link=-jump-table-density={}
WC.K.R bool  device-stack-protector  since=12.6 link=--device-stack-protector=true ptxas=--device-stack-protector=true
WC.K.R bool  device-stack-protector=false      since=12.6
WC.K.R -     no-cache                          since=12.9
WC.K.R word  frandom-seed                      since=12.9
WCMK.R free  define-macro -D
WCMK.R free  undefine-macro -U
WCMK.R free  include-path -I                   adds
.C.K.. word  use-bundled-headers
WC.K.R free  pre-include -include              adds
WC.K.R -     no-source-include
WCMK.R word  std
WCMK.R word  std=c++23                         since=13.3
WC.K.R bool  builtin-move-forward
WC.K.R bool  builtin-initializer-list
...... -     pch                               since=12.8
...... word  create-pch                        since=12.8 pch=file writes={}
...... word  use-pch                           since=12.8 pch=file
...... word  pch-dir                           since=12.8 pch=setting
...K.R bool  pch-verbose                       pch=setting
...K.R bool  pch-messages                      since=12.8 pch=setting
...K.R bool  instantiate-templates-in-pch      pch=setting
WCMK.R -     disable-warnings -w
...K.R -     Wreorder
...K.R -     Wconversion
WC.K.R word  warning-as-error -Werror          errors
...K.R word  fmax-errors
.CMK.R -     restrict
WC.K.R -     device-as-default-execution-space -default-device
WCMK.R -     device-int128
.C.K.R -     device-float128                   since=12.6
...K.R word  optimization-info -opt-info
.C.K.R -     display-error-number -err-no
.C.K.R -     no-display-error-number -no-err-no
WC.K.R word  diag-error                        adds errors
WC.K.R word  diag-suppress                     adds
WC.K.R word  diag-warn                         adds
WC.K.R bool  brief-diagnostics -brief-diag     since=12.1
...... word  time                              writes={}
...... word  time=                             link=-time local
...K.R word  split-compile                     link=-split-compile={} local
...K.R -     fdevice-syntax-only               since=12.4
WC.K.R -     minimal                           since=12.4
...... word  fdevice-time-trace                writes={}.json
...K.R -     utf-8
...K.R bool  version-ident
"""
_UNDOCUMENTED = """
...... flags Xcudafe                           adds
...... -     generate-builtins
...... -     genbuiltins
...... word  apply-controls
"""
_PTXAS = """
WCMKLR word  opt-level -O                      sets=optimization
WCMKLR -     generate-line-info -lineinfo      sets=lineinfo optional
WCMKLR -     verbose -v                        optional
WCMKLR word  maxrregcount                      sets=maxrregcount
WCMKLR word  device-function-maxrregcount -func-maxrregcount
WCMKLR word  maxntid                           since=12.3
WCMKLR word  minnctapersm                      since=12.3
WCMKLR -     override-directive-values         since=12.4
WCMKLR word  def-load-cache -dlcm
WCMKLR word  def-store-cache -dscm
WCMKLR word  force-load-cache -flcm            sets=ptxas:def-load-cache
WCMKLR word  force-store-cache -fscm           sets=ptxas:def-store-cache
WCMKLR bool  allow-expensive-optimizations
WCMKLR -     disable-optimizer-constants -disable-optimizer-consts
WCMKLR -     dont-merge-basicblocks -no-bb-merge
WCMKLR -     compile-only -c                   local
WCMKLR bool  position-independent-code -pic
WCMKLR -     preserve-relocs
WCMKLR -     return-at-end -ret-end
WCMKLR -     make-errors-visible-at-exit       since=12.5
WCMKLR -     disable-warnings -w               optional
WCMKLR -     warning-as-error -Werror          optional
WCMKLR -     warn-on-double-precision-use -warn-double-usage optional
WCMKLR -     warn-on-local-memory-usage -warn-lmem-usage optional
WCMKLR -     warn-on-spills -warn-spills       optional
WCMKLR -     suppress-stack-size-warning       optional
WCMKLR word  entry -e                          local
WCMKLR word  gpu-name -arch                    local
.CMK.R -     device-debug -g                   sets=optimization
.CMK.R word  Ofast-compile -Ofc                sets=optimization
.CMK.R word  register-usage-level -regUsageLevel
.CM... word  output-file -o                    local writes={}
.CM... word  options-file -optf                local
.CMK.R -     compile-as-tools-patch -astoolspatch
.CMK.R -     suppress-async-bulk-multicast-advisory-warning since=12.2 optional
.CMK.R -     g-tensor-memory-access-check      since=12.8
.CMK.R word  sanitize                          since=12.9 sets=sanitize
.CMK.R -     gno-tensor-memory-access-check    since=13.0.88
.CM... word  fdevice-time-trace                local
.CM... word  apply-controls                    local
"""
_LINKER = """
...K.R -     verbose
...KLR -     lto                               pipeline
...K.R -     ptx
...K.R -     g                                 sets=optimization link=-g
...KLR bool  fma                               sets=fmad link=-fma={}
...K.R word  kernels-used
...K.R word  variables-used
...K.R -     optimize-unused-variables
...K.R -     nvvm-latest
...K.R word  split-compile-extended
...K.R -     r
...K.R -     O0                                sets=optimization
...K.R -     O1                                sets=optimization
...K.R -     O2                                sets=optimization
...K.R -     O3                                sets=optimization
"""


def _read(table: str, prefix: str = "") -> dict[str, Facts]:
    rows = {}
    for safe, value, name, *rest in map(str.split, table.strip().splitlines()):
        short = rest.pop(0) if rest and rest[0].startswith("-") else ""
        notes = {key: text or True for key, _, text in (note.partition("=") for note in rest)}
        rows[prefix + name] = Facts(safe, value, short, **notes)  # type: ignore[arg-type]
    return rows


NVRTC, PTXAS, LINKER = _read(_NVRTC), _read(_PTXAS, "ptxas:"), _read(_LINKER)
# A word without a dash has an empty name.
TABLE = NVRTC | PTXAS | LINKER | _read(_UNDOCUMENTED) | {"": Facts("K", adds=True), "ptxas:": Facts("CM", adds=True)}


def facts_of(name: str, value: str) -> Facts:
    """Looks a flag up. An unknown flag that begins with X is for an inner tool, and so counts as safe for nothing."""
    found = TABLE.get(f"{name}={value}") or TABLE.get(name)
    return found or Facts("CMK" if name.startswith("ptxas:") else "" if name.startswith("X") else "K")
