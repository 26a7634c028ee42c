"""What this system calls NVIDIA's libraries, and where it keeps them."""

import os

NVRTC, LINKER, DEVICE_RUNTIME = "libnvrtc.so", "libnvJitLink.so", "libcudadevrt.a"

_MACHINE = os.uname().machine
TARGET = "targets/" + {"aarch64": "sbsa"}.get(_MACHINE, _MACHINE) + "-linux"  # within a toolkit
TOOLKITS = "/usr/local/cuda", "/opt/cuda"
LIBRARY_PATH = "LD_LIBRARY_PATH"
LIBRARY_FOLDERS = f"/usr/lib/{_MACHINE}-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"
HEADER_FOLDERS = "/usr/local/cuda/include", "/usr/include", "/opt/cuda/include"
