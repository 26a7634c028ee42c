"""The options that NVRTC's and nvJitLink's manuals list, by their long names."""

NVRTC = (
    *("gpu-architecture", "device-c", "device-w", "relocatable-device-code", "extensible-whole-program"),
    *("tile-preview", "enable-tile", "tile-only", "simt-only", "default-tile", "diagnose-implicit-tile-var"),
    *("device-debug", "generate-line-info", "dopt", "Ofast-compile", "ptxas-options", "maxrregcount", "ftz"),
    *("prec-sqrt", "prec-div", "fmad", "fno-signed-zeros", "ffinite-math-only", "use_fast_math"),
    *("extra-device-vectorization", "modify-stack-limit", "dlink-time-opt", "gen-opt-lto", "optix-ir"),
    *("jump-table-density", "device-stack-protector", "no-cache", "frandom-seed", "define-macro", "undefine-macro"),
    *("include-path", "use-bundled-headers", "pre-include", "no-source-include", "std", "builtin-move-forward"),
    *("builtin-initializer-list", "pch", "create-pch", "use-pch", "pch-dir", "pch-verbose", "pch-messages"),
    *("instantiate-templates-in-pch", "disable-warnings", "Wreorder", "Wconversion", "warning-as-error"),
    *("fmax-errors", "restrict", "device-as-default-execution-space", "device-int128", "device-float128"),
    *("optimization-info", "display-error-number", "no-display-error-number", "diag-error", "diag-suppress"),
    *("diag-warn", "brief-diagnostics", "time", "split-compile", "fdevice-syntax-only", "minimal"),
    *("fdevice-time-trace", "utf-8", "version-ident"),
)
# Those that only nvJitLink has. It also takes -O0 to -O3, and -time without a file.
LINKER = (
    *("verbose", "lto", "ptx", "g", "fma", "kernels-used", "variables-used", "optimize-unused-variables"),
    *("nvvm-latest", "split-compile-extended", "r", "O0", "O1", "O2", "O3"),
)
# Those of NVRTC's that name a file to write, or a precompiled header to read.
WITH_FILES = ("time", "fdevice-time-trace", "pch", "create-pch", "use-pch", "pch-dir", "use-bundled-headers")
