"""Every job gets the answer that NVRTC gives it in a fresh process, whatever goes on around it.

Each step submits jobs that differ in one setting, and does something to them while they are in flight. The steps take
the differences in a random order, so that every run meets each of them. `make soak` runs this for long.
"""

import dataclasses
import inspect
import os
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from clients import DIED, Connected, Host, Local, Run
from differences import CURE, DIFFERENCES, FOLDERS, HEADER_TEXTS, INCLUDES, SHORT, SMALL, USUAL, call_of, placed
from hypothesis import HealthCheck, Phase, assume, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import nvrtcpool
from direct import locate
from support import PATIENCE, ROOT, is_gone, wait_until

EVERY_DIFFERENCE = [each for group in DIFFERENCES.values() for each in group]
MAX_OPEN = 12  # pools and servers

backgrounds = st.fixed_dictionaries(
    {
        "includes": st.sampled_from(list(INCLUDES)),
        "costly": st.booleans(),
        "body": st.sampled_from(["plain", "asserts", "counts its path"]),
        "options": st.sampled_from([(), (), ("-lineinfo",), ("-G",), ("-rdc=true",), ("--no-source-include",)]),
        "pool.fallbacks": st.sampled_from([(), (CURE,)]),
    }
)
folders, indices = st.sampled_from(FOLDERS), st.integers(0, 3)


@dataclasses.dataclass(eq=False)
class Pending:
    case: dict
    right: list  # the answers that it may get
    future: object = None
    saw_an_edit: bool = False


class LookAlikes(RuleBasedStateMachine):
    def __init__(self, kind, differences, counts):
        super().__init__()
        self.counts, self.differences = counts, [each for each in differences if each.setting not in kind.lacks]
        self.stack = ExitStack()
        self.stack.callback(os.chdir, os.getcwd())
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.rmtree(Path(os.environ["NVRTCPOOL_CACHE_DIR"], "entries-v2"), ignore_errors=True)  # of the last run
        self.oracle, self.known = Host(self.root / "oracle", self.stack), {}
        self.clients = kind(self.root)
        self.stack.callback(self.clients.close)
        self.pending, self.earlier, self.files = [], [], {}
        for number, folder in enumerate(FOLDERS):
            (self.root / folder).mkdir(parents=True)
            if not folder.endswith("src"):
                self.write(folder, f"#define VALUE {10 + number}\n")
        (self.root / "link").symlink_to("a")
        # `make soak` installs another release. Without one, the same release by another path has to do.
        (self.root / "other_nvrtc").symlink_to(
            max(ROOT.glob(".toolkits/13*/*/*/lib/libnvrtc.so.*"), default=locate()[0])
        )

    @initialize(data=st.data())
    def shuffle(self, data):
        order = data.draw(st.permutations(self.differences))
        assume(order != self.differences)  # Hypothesis begins with its simplest run, which repeats one rule
        self.order = iter(order)

    @rule(background=backgrounds)
    def submit_one_after_another(self, background):
        for case in self.look_alikes(background):
            self.submit([case])
            self.check()

    @rule(background=backgrounds)
    def submit_while_paused(self, background):
        self.submit(self.look_alikes(background), paused=True)

    @rule(background=backgrounds)
    def pause_in_mid_compile(self, background):
        jobs = self.submit(self.look_alikes(background))
        with self.clients.pool(jobs[0].case, False).paused():
            self.submit([job.case for job in jobs])

    @rule(background=backgrounds)
    def submit_to_a_second_pool_too(self, background):
        jobs = self.submit(self.look_alikes(background))
        self.submit([job.case for job in reversed(jobs)], twin=True)

    @rule(background=backgrounds, folder=folders, text=st.sampled_from(HEADER_TEXTS))
    def edit_or_shadow_a_header(self, background, folder, text):
        cases = self.look_alikes(background)
        self.check(lambda job: job.saw_an_edit)  # after two edits, a job could have seen a part of each
        self.submit(cases)
        self.write(folder, text)
        for job in self.pending:
            job.saw_an_edit = True
            job.right += self.right_answers(job.case)
        self.submit(cases)

    @rule(background=backgrounds, project=st.sampled_from("ab"))
    def remove_the_header_beside_the_source(self, background, project):
        cases = self.look_alikes(background)
        self.submit(cases)
        self.check()
        if self.files.pop(f"{project}/src", None):
            (self.root / project / "src/cfg.h").unlink()
        self.submit(cases)

    @rule(background=backgrounds, index=indices)
    def cancel_one_of_two_equal_jobs(self, background, index):
        jobs = self.submit(self.look_alikes(background))
        victim = jobs[index % len(jobs)]
        self.submit([victim.case])
        if self.clients.cancel(victim.future):
            self.pending.remove(victim)
            self.counts["cancelled"] += 1

    @rule(background=backgrounds, index=indices)
    def kill_a_worker(self, background, index):
        cases = self.look_alikes(background)
        self.check()
        jobs = self.submit(cases)
        pool = self.clients.pool(cases[index % len(cases)], False)
        wait_until(lambda: any(each.busy for each in pool.stats().workers) or all(job.future.done() for job in jobs))
        if workers := sorted(pool.stats().workers, key=lambda worker: not worker.busy):
            with suppress(psutil.NoSuchProcess):
                psutil.Process(workers[0].pid).kill()
                self.counts["kills"] += 1
            wait_until(lambda: is_gone(workers[0].pid))
        for job in jobs:
            job.right = self.right_answers(job.case, may_die=True)
        self.check()

    def teardown(self):
        with self.stack:
            self.check()
            self.submit(self.earlier)
            self.check()

    def look_alikes(self, background):
        """Cases that differ in the next difference alone. First, those of the last step are asked for once more."""
        self.check(lambda job: len(self.pending) > 8)
        if len(self.clients) > MAX_OPEN:
            self.check()
            self.clients.close()
        self.submit(self.earlier)
        difference = next(self.order)
        note(f"# they differ in {difference.setting}: {difference.values}")
        shared = placed(USUAL | background | difference.shows_with, self.root)
        shared = {name: value for name, value in shared.items() if name not in self.clients.lacks}
        self.earlier = cases = [shared | {difference.setting: placed(each, self.root)} for each in difference.values]
        if difference.is_limit:  # the limit is low first, and is raised once a fallback has answered
            for case in cases:
                case["heavy"] = self.counts["jobs"] + 1
            self.submit(cases[:1])
            self.check()
        return cases

    def submit(self, cases, *, twin=False, paused=False):
        jobs = [Pending(case, self.right_answers(case)) for case in cases]
        pools = [self.clients.pool(case, twin) for case in cases]
        with ExitStack() as pauses:
            for pool in pools if paused else ():
                pauses.enter_context(pool.paused())
            for job in jobs:
                job.future = self.clients.submit(job.case, twin)
        self.pending += jobs
        self.counts["jobs"] += len(jobs)
        return jobs

    def check(self, chosen=lambda job: True):
        for job in list(filter(chosen, self.pending)):
            self.pending.remove(job)
            answer = self.clients.answer(job.future, job.case)
            assert answer in job.right, f"{job.case} got another answer than NVRTC's"
            self.counts["died" if answer == DIED else "compiled" if any(answer.outputs) else "errors"] += 1

    def right_answers(self, case, may_die=False):
        """NVRTC's answer for the files as they are now. After a death, that of the fallback."""
        may_die |= SHORT in (case.get("timeout"), case.get("pool.timeout")) or case.get("pool.memory_limit") == SMALL
        own = self.ask(call_of(case))
        if not may_die and own != DIED:
            return [own]
        if not case.get("pool.fallbacks"):
            return [own, DIED]
        rescued = self.ask(call_of(case, CURE))
        rescued = rescued if rescued != DIED and any(rescued.outputs) else DIED
        return [own, rescued, DIED] if may_die else [rescued]

    def ask(self, call):
        if (key := repr((call, self.files))) not in self.known:
            self.known[key] = self.oracle.submit(call).result(PATIENCE)
        return self.known[key]

    def write(self, folder, text):
        (self.root / "new").write_text(text)
        (self.root / "new").rename(self.root / folder / "cfg.h")
        self.files[folder] = text


@pytest.mark.parametrize("group", DIFFERENCES)
@pytest.mark.parametrize("kind", [Local, Connected, Run])
def test_every_job_gets_its_own_answer(kind, group, request):
    if kind is Run and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    runs, counts = request.config.getoption("--soak"), Counter()
    differences = EVERY_DIFFERENCE if runs else DIFFERENCES[group]

    @seed(f"{request.config.getoption('--seed')} {kind.__name__} {group}")
    def machine():
        return LookAlikes(kind, differences, counts)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=runs or 1,
            stateful_step_count=1 + sum(each.setting not in kind.lacks for each in differences),
            phases=[Phase.generate],  # a run depends on timing, so it cannot be shrunk
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(dict(counts))
    assert counts["compiled"] > len(differences)


def test_every_field_of_a_job_and_of_a_pool_has_a_difference():
    fields = {field.name for field in dataclasses.fields(nvrtcpool.Job)} - {"source"}
    fields |= {f"pool.{name}" for name in inspect.signature(nvrtcpool.Pool).parameters}
    assert {each.setting for each in EVERY_DIFFERENCE} == fields | {"body", "directory"}
