"""`python -m nvrtcpool`, which is the same as the `nvrtcpool` command."""

from ._cli import main

main()
