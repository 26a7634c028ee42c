"""Packs: jobs, their headers and their binaries in one file. docs/packs.md describes them."""
