"""Packs: jobs, their headers and their binaries in one file. docs/reference/packs.md describes them."""
