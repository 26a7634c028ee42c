"""The examples and the README's snippets run."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from support import ROOT, environment

README = (ROOT / "README.md").read_text()


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], env=environment(), capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("autotune.py --quick", r"(?s)killed by SIGSEGV.*[1-7] of 8 candidates"),
        ("library_backend.py", r"(?s)_Z11elementwiseIf.*does not compile.*1 served"),
        ("service.py", "kernel: compiled\na crash: CompilerCrash\na hang: CompileTimeout"),
    ],
)
def test_the_examples(example, expected, needs):
    needs(12, 4)
    output = python(*example.split(), cwd=ROOT / "examples")
    assert re.search(expected, output) and "wrong" not in output


def test_the_readmes_python(needs):
    needs(12, 4)
    snippets = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert "killed by SIGSEGV" in python("-c", "\n".join(snippets), cwd=ROOT)


def test_the_readmes_commands(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = re.findall(r"^nvrtcpool ((?:.*\\\n)*.*)", README, re.MULTILINE)
    for command in commands:
        subprocess.run(
            f"{sys.executable} -m nvrtcpool {command}", shell=True, cwd=tmp_path, env=environment(), check=True
        )
    assert commands and "sweep.html" in os.listdir(tmp_path)


def test_every_link_between_documents_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name


def test_the_plain_install_accepts_the_cuda_bindings_that_pytorch_pins():
    plain = {each.name: each.specifier for each in map(Requirement, requires("nvrtcpool")) if not each.marker}
    assert "cuda-python" not in plain  # each of its releases demands its own cuda-bindings
    assert "cuda-core" not in plain  # its newest release refuses the cuda-bindings of PyTorch 2.10
    assert all(pin in plain["cuda-bindings"] for pin in ("12.9.4", "13.0.3", "14.0"))
