"""The manual is true where a test can tell: its programs run, its predictions hold, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from nvrtcpool import Job
from pages import GUIDES, blocks_of, follow, pages_that_need
from support import ROOT, environment, tiny

MANUAL = sorted(ROOT.glob("docs/**/*.md"))


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], env=environment(), capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("autotune.py --quick", r"(?s)killed by SIGSEGV.*[1-7] of 8 candidates"),
        ("library_backend.py", r"(?s)_Z11elementwiseIf.*does not compile.*1 served"),
        (
            "search.py 1000",
            r"[1-9]\d* mended, [1-9]\d* duplicates, \d+ cancelled\nThe best has \d+ threads with \d\d out",
        ),
        ("search.py 0", r"^1 candidates: 0 mended, 0 duplicates, 0 cancelled\n$"),
        ("service.py", "kernel: compiled\na crash: CompilerCrash\na hang: CompileTimeout"),
    ],
)
def test_the_examples(example, expected, needs):
    needs(12, 4)
    output = python(*example.split(), cwd=ROOT / "examples")
    assert re.search(expected, output) and "wrong" not in output


@pytest.mark.parametrize("page", pages_that_need(""), ids=lambda page: page.stem)
def test_a_page_does_what_it_says(page, tmp_path, needs):
    needs(12, 4)
    if "nvrtcpool run " in "".join(block.code for block in blocks_of(page)) and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    follow(page, tmp_path)
    assert ("sweep.html" in page.read_text()) == (tmp_path / "sweep.html").exists()


@pytest.mark.parametrize("page", pages_that_need("gpu"), ids=lambda page: page.stem)
def test_a_page_does_what_it_says_on_a_gpu(page, tmp_path, gpu):
    follow(page, tmp_path, "gpu")


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_is_short_and_some_test_runs_each_of_its_programs(page):
    text, blocks = page.read_text(), blocks_of(page)
    assert len(text.split()) < 700
    assert blocks and {block.need for block in blocks} <= {"", "gpu", "ray"}  # tests/ray_cluster runs the last kind
    checked = len(blocks) + sum(bool(block.printed) for block in blocks)
    assert len(re.findall(r"(?m)^ *```", text)) == 2 * (checked + text.count("```console"))


def test_the_examples_of_when_a_pack_serves(make_pool, tmp_path):
    table = re.findall(r"(?m)^\| `(Job.*)` \| `(Job.*)` \| (yes|no)", (ROOT / "docs/reference/packs.md").read_text())
    builder, names, served = make_pool(arch="sm_80"), {"Job": Job, "source": tiny(0)}, []
    for packed, asked, _ in table:
        assert builder.pack([eval(packed, names)], tmp_path / "k.pack") == []
        reader = make_pool(arch="sm_80", cache=False, packs=[tmp_path / "k.pack"])
        with reader.paused():  # so a miss is not compiled
            future = reader.submit(eval(asked, names))
            served.append((packed, asked, "no" if future.cancel() else future.result().cached and "yes"))
        reader.close()
    assert table and served == table


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links_in(page):
    """The file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / (name or page.name)).resolve(), anchor) for name, anchor in links]


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_between_documents_leads_somewhere():
    broken = [
        f"{page.relative_to(ROOT)} links to {target}#{anchor}"
        for page in (*ROOT.glob("*.md"), *MANUAL)
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in MANUAL} <= {target for target, _ in links_in(ROOT / "README.md")}


def test_the_plain_install_accepts_the_cuda_bindings_that_pytorch_pins():
    plain = {each.name: each.specifier for each in map(Requirement, requires("nvrtcpool")) if not each.marker}
    assert "cuda-python" not in plain  # each of its releases demands its own cuda-bindings
    assert "cuda-core" not in plain  # its newest release refuses the cuda-bindings of PyTorch 2.10
    assert all(pin in plain["cuda-bindings"] for pin in ("12.9.4", "13.0.3", "14.0"))
