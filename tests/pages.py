"""Runs the code of a Markdown page as a reader would: block after block, in one folder.

- A `python` block is a program, and an `sh` block is a list of commands. Each must succeed.
- A `python` block whose first line is a comment with a file's name is saved under that name, and is not run.
- A `text` block right after a block is what that block prints. "..." stands for any text.
- `<!-- needs: gpu -->` on the line before a block says what the block needs.
- A `console` block is not run. It is for commands that install something, or that belong on another machine.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support import PATIENCE, ROOT, environment

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))

_BLOCK = r"(?ms)^(?:<!-- needs: (\w+) -->\n)?```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
_VARIES_WITH_NVRTC = r"(?m)\d+(?= registers)|^sm_\d+ .*%.*"  # a count of registers, and a row of a sweep's table


class Block(NamedTuple):
    need: str
    language: str
    code: str
    printed: str


def blocks_of(page):
    return [Block(*parts) for parts in re.findall(_BLOCK, page.read_text())]


def pages_that_need(need):
    """With "", the pages that have a block which runs anywhere."""
    return [
        page
        for page in (ROOT / "README.md", *GUIDES)
        if any(block.need == need and not _file_name(block) for block in blocks_of(page))
    ]


def follow(page, folder, need="", **variables):
    """Saves the page's files in the folder, and runs the blocks that have this need."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for block in blocks_of(page):
        if name := _file_name(block):
            (folder / name).write_text(block.code)
        elif block.need == need:
            _run(block, folder, environment(PATH=path, PYTHONUNBUFFERED=1, **variables))


def _file_name(block):
    match = re.match(r"# (\w+\.py)\n", block.code)
    return match and match[1]


def _run(block, folder, variables):
    command = [sys.executable, "-c"] if block.language == "python" else ["sh", "-ec"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([*command, block.code], cwd=folder, env=variables, text=True, timeout=2 * PATIENCE, **streams)
    report = f"{block.code}\nprinted:\n{done.stdout}"
    assert done.returncode == 0 and "Traceback" not in done.stdout, report
    if block.printed:
        expected, actual = (re.sub(_VARIES_WITH_NVRTC, "?", text) for text in (block.printed, done.stdout))
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(expected, actual, flags), report
