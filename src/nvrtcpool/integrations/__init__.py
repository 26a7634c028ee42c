"""One line to put tinygrad, Kernel Tuner or CuPy on a pool.

Each module has `install(pool=None)` and `uninstall()`, and imports its host only when one of them is called.
"""
