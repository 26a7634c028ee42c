"""Every job gets the answer that NVRTC gives it in a fresh process, whatever goes on around it.

Each step submits jobs that differ in one setting, and lets an event happen while they are in flight. The steps go
through the differences and the events in a random order, so that even a short run meets them all. That is also why
there is one rule: Hypothesis leaves some rules out of each run. `make soak` runs this for long.
"""

import dataclasses
import inspect
import itertools
import os
import shutil
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
import pytest
from clients import DIED, Connected, Local, Run
from differences import CURE, DIFFERENCES, EDITS, FAILING, HEADERS, INCLUDES, NEUTRAL, SHAPES
from hypothesis import HealthCheck, Phase, assume, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from world import World

import nvrtcpool
from command import invoke
from nvrtcpool import Link
from nvrtcpool._cache import open_folder
from packing import jobs_in
from support import ARCH, PATIENCE, is_gone, wait_until

EVERY_DIFFERENCE = [each for group in DIFFERENCES.values() for each in group]
MAX_OPEN = 12  # pools and servers
MAX_PENDING = 8

BACKGROUNDS = {
    "includes": list(INCLUDES),
    "costly": [False, False, True],
    "shape": list(SHAPES),
    "body": ["plain", "asserts", "counts its path"],
    "options": [(), (), (), *zip(("-lineinfo", "-G", "-rdc=true", "-dlto", "--no-source-include", "--pch"))],
    "pool.fallbacks": [(), (CURE,)],
}


@dataclasses.dataclass(eq=False)
class Pending:
    case: dict
    right: list  # the answers that it may get
    future: object = None
    saw_an_edit: bool = False


class LookAlikes(RuleBasedStateMachine):
    def __init__(self, kind, differences, counts):
        super().__init__()
        self.differences, self.counts = differences, counts
        self.stack = ExitStack()
        self.stack.callback(os.chdir, os.getcwd())
        open_folder().prune(0)  # what the last run left
        self.world = World(self.stack)
        self.clients = kind(self.world.root, counts)
        self.stack.callback(self.clients.close)
        self.pending, self.earlier = [], []

    @initialize(data=st.data(), chance=st.randoms(use_true_random=True))
    def shuffle(self, data, chance):
        differences = data.draw(st.permutations(self.differences))
        assume(differences != self.differences)  # Hypothesis begins with its simplest run, which is not worth its time
        events = data.draw(st.permutations([name for name in dir(self) if name.startswith("meanwhile_")]))
        self.steps, self.chance = zip(itertools.cycle(differences), itertools.cycle(events)), chance

    @rule()
    def step(self):
        self.check(lambda _: len(self.pending) > MAX_PENDING)
        if len(self.clients) > MAX_OPEN:
            self.check()
            self.clients.close()
        self.submit(self.earlier)  # which the cache now answers, rightly or not

        difference, event = next(self.steps)
        background = {name: self.chance.choice(values) for name, values in BACKGROUNDS.items()}
        note(f"# {difference.setting} in {difference.values}, {event}, {background}")
        cases = [
            {name: value for name, value in case.items() if name not in self.clients.lacks}
            for case in self.world.look_alikes(difference, background)
        ]
        if difference.is_limit:  # it is low first, and is raised once a fallback has answered
            cases = [case | {"heavy": self.counts["jobs"] + 1} for case in cases]
            self.submit(cases[:1])
            self.check()
        self.earlier = cases
        if cases[0]["costly"]:  # each is part of a sweep, and so is forked from a checkpoint
            cases = [each for case in cases for each in (case, case | {"defines": {"MACRO": 9}})]
        getattr(self, event)(cases)

    def teardown(self):
        with self.stack:
            self.check()
            self.submit(self.earlier)
            self.check()

    def meanwhile_each_waits_for_the_last(self, cases):
        for case in cases:
            self.submit([case])
            self.check()

    def meanwhile_the_pool_is_paused(self, cases):
        self.submit(cases, paused=True)

    def meanwhile_equal_jobs_come_late(self, cases):
        self.submit(cases)
        self.submit(cases, paused=True)

    def meanwhile_a_second_pool_has_them_too(self, cases):
        self.submit(cases)
        self.submit(cases[::-1], twin=True)

    def meanwhile_a_header_is_edited(self, cases):
        self.edit(cases, self.chance.choice(["a/inc", "a/inc", "b/inc", "b/src"]))

    def meanwhile_a_header_is_shadowed_for_a_time(self, cases):
        self.edit(cases, "a/src")
        self.check()
        self.world.write("a/src", None)

    def meanwhile_they_fail_and_a_header_is_edited(self, cases):
        body = self.chance.choice(FAILING)
        failing = [case | {"body": body} for case in cases]
        self.submit(failing)
        self.check()
        self.edit(failing, "a/inc")

    def meanwhile_a_header_is_missing_for_a_time(self, cases):
        self.check()
        for folder in ("a/inc", "a/common"):
            self.world.write(folder, None)
        for _ in ("fails", "is remembered"):
            self.submit(cases)
            self.check()
        for folder in ("a/common", "a/inc"):
            self.world.write(folder, HEADERS[folder])
            self.submit(cases)
            self.check()

    def meanwhile_one_of_two_equal_jobs_is_cancelled(self, cases):
        victim = self.chance.choice(self.submit(cases))
        self.submit([victim.case])
        if self.clients.cancel(victim.future):
            self.pending.remove(victim)
            self.counts["cancelled"] += 1

    def meanwhile_a_worker_is_killed(self, cases):
        self.check()
        jobs, pool = self.submit(cases), self.clients.pool(self.chance.choice(cases), twin=False)
        wait_until(lambda: any(each.busy for each in pool.stats().workers) or all(job.future.done() for job in jobs))
        if worker := max(pool.stats().workers, key=lambda worker: worker.busy, default=None):
            with suppress(psutil.NoSuchProcess):
                psutil.Process(worker.pid).kill()
                self.counts["kills"] += 1
            wait_until(lambda: is_gone(worker.pid))
        for job in jobs:
            job.right = self.world.right_answers(job.case, may_die=True)
        self.check()

    def meanwhile_they_are_packed_and_rebuilt_without_their_files(self, cases):
        self.check()
        packs, project = self.clients.pack(cases), self.world.root / "a"
        away = project.rename(self.world.root / "away")
        done = invoke("pack", *packs, "-o", rebuilt := f"{packs[0]}.rebuilt")
        assert done.returncode in (0, 1), done.stderr
        away.rename(project)
        self.counts["rebuilt"] += len(jobs_in(rebuilt))
        packed = [case | {"pool.packs": (rebuilt, *map(str, packs)), "pool.cache": False} for case in cases]
        self.submit(packed)
        self.check()
        self.edit(packed, "a/inc")

    def meanwhile_a_pack_from_elsewhere_serves_compatibly(self, cases):
        self.check()
        packed = cases[0] | {"arch": "sm_80", "pool.nvrtc": str(self.world.root / "other_nvrtc")}
        settings = {"pool.packs": tuple(map(str, self.clients.pack([packed]))), "pool.pack_match": "compatible"}
        cases = [case | settings | {"arch": "sm_86", "packed": packed} for case in cases]
        self.submit(cases)
        self.check()
        self.edit(cases, "a/inc")
        self.check()

    def meanwhile_their_lto_ir_is_linked_and_the_links_are_packed(self, cases):
        usual = [case | {"options": (), "arch": ARCH, "pool.nvrtc": None} for case in cases]
        sound = [case for case in usual if self.world.answer(case) != DIED]  # the linker has the same assembler
        answers = [self.world.answer(case | {"options": ("-dlto",)}) for case in sound]
        codes = dict.fromkeys(answer.outputs[2] for answer in answers if answer != DIED and any(answer.outputs))
        flags = (), ("-Xptxas=-O0",)
        links = [Link([code], arch=ARCH, options=options) for code in list(codes)[:2] for options in flags]
        self.submit(cases)
        pool, pack = self.clients.pool(self.world.usual, twin=False), self.world.root / f"{self.counts['jobs']}.pack"
        with pool.paused():
            futures = [pool.submit(link, priority=self.chance.randrange(3)) for link in links * 2]
            futures = [future for future in futures if self.chance.random() < 0.8 or not future.cancel()]
        assert pool.pack(links[::2], pack) == []
        reader = self.clients.pool(self.world.usual | {"pool.packs": (str(pack),)}, twin=False)
        for future in futures + (read := list(map(reader.submit, links))):
            if future.result(PATIENCE).cubin != self.world.cubin_of(future.job):
                raise AssertionError(f"{future.job} got another cubin than nvJitLink's")
            self.counts["links"] += 1
        assert [future.result().origin == "pack" for future in read] == [True, False] * (len(links) // 2)

    def edit(self, cases, folder):
        self.check(lambda job: job.saw_an_edit)  # after two edits, a job could have seen a part of each
        self.submit(cases)
        for job in self.pending:
            job.saw_an_edit = True
        crashed = [self.world.answer(job.case) == DIED for job in self.pending]
        self.world.write(folder, self.chance.choice(EDITS))
        for job, may_die in zip(self.pending, crashed, strict=True):  # its fallback may come after the edit
            job.right += self.world.right_answers(job.case, may_die)
        self.submit(cases)

    def submit(self, cases, *, twin=False, paused=False):
        jobs = [Pending(case, self.world.right_answers(case)) for case in cases]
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
            if answer not in job.right:  # pytest would take minutes to explain an assertion about binaries
                raise AssertionError(f"{job.case} got another answer than NVRTC's: {str(answer)[-300:]}")
            self.counts["died" if answer == DIED else "binaries" if any(answer.outputs) else "errors"] += 1


# In these, each difference is met and each kind of client meets each event. `make test-full` has every pair.
USUAL_PAIRS = [(Local, "pool"), (Connected, "job"), (Run, "places")]


@pytest.mark.parametrize(
    ("kind", "group"),
    [
        pytest.param(*pair, marks=[pytest.mark.full] * (pair not in USUAL_PAIRS))
        for pair in itertools.product([Local, Connected, Run], DIFFERENCES)
    ],
)
def test_every_job_gets_its_own_answer(kind, group, request):
    if kind is Run and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    runs, counts = request.config.getoption("--soak"), Counter()
    differences = [
        each for each in (EVERY_DIFFERENCE if runs else DIFFERENCES[group]) if each.setting not in kind.lacks
    ]

    @seed(f"{request.config.getoption('--seed')} {kind.__name__} {group}")
    def machine():
        return LookAlikes(kind, differences, counts)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=runs or 1,
            stateful_step_count=1 + max(len(differences), 13),  # the shuffle, and enough for each difference and event
            phases=[Phase.generate],  # a run depends on timing, so it cannot be shrunk
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(dict(counts))
    assert counts["binaries"] > len(differences)
    assert counts["remembered errors"] or kind is Run  # a program cannot tell


def test_every_field_of_a_job_and_of_a_pool_has_a_difference():
    fields = {field.name for field in dataclasses.fields(nvrtcpool.Job)} - {"source"}
    fields |= {f"pool.{name}" for name in inspect.signature(nvrtcpool.Pool).parameters}
    assert {each.setting for each in EVERY_DIFFERENCE} == fields | {"body", "shape", "directory"}


def test_every_difference_shows_in_nvrtcs_answers(needs):
    needs(12, 4)
    with ExitStack() as stack:
        world = World(stack)
        for difference in (each for each in EVERY_DIFFERENCE if each.setting not in NEUTRAL):
            answers = {world.right_answers(case)[0] for case in world.look_alikes(difference, {})}
            assert len(answers) == len(difference.values), difference
        assert DIED in {world.answer(case) for case in world.look_alikes(DIFFERENCES["places"][0], {})}
