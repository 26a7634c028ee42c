"""The plain pool stays small: a feature that is off is not imported."""

import json
import subprocess
import sys

import pytest

from support import ARCH, run_host, tiny

FEATURES = {"_cache", "_checkpoints", "_cli", "_headers", "_joblog", "_pack", "_ray", "_run", "_server", "_triage"}


def lines_loaded(arguments):
    """The number of lines in each module of ours that one compile imports."""
    script = f"""
import json, sys, nvrtcpool
with nvrtcpool.Pool(1, {arguments}) as pool:
    pool.compile({tiny(0)!r}, arch={ARCH!r})
ours = (module for name, module in sys.modules.items() if name.startswith("nvrtcpool"))
print(json.dumps({{module.__name__: len(open(module.__file__, "rb").readlines()) for module in ours}}))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


def features_in(modules):
    return FEATURES.intersection(part for name in modules for part in name.split("."))


def test_a_plain_compile_loads_no_feature_and_at_most_6500_lines():
    loaded = lines_loaded("cache=False, accelerate=False")
    assert not features_in(loaded) and sum(loaded.values()) <= 6500


@pytest.mark.parametrize(("arguments", "feature"), [("cache=False", "_checkpoints"), ("accelerate=False", "_cache")])
def test_a_feature_brings_no_other(arguments, feature):
    assert features_in(lines_loaded(arguments)) == {feature}


@pytest.mark.parametrize("module", ["_cache.entries", "_checkpoints.policy", "_resolve.headers"])
def test_a_fork_while_another_thread_imports_a_feature_leaves_the_child_able_to_compile(module):
    run_host(f"""
        from support import PATIENCE
        midway = threading.Event()

        class Slow:
            def find_spec(name, *_):
                if name == "nvrtcpool.{module}" and not midway.is_set():
                    midway.set()
                    time.sleep(0.1)

        def compile():
            with new_pool() as pool:
                return pool.compile(tiny(0), headers={{"a.h": "", "b.h": ""}})

        sys.meta_path.insert(0, Slow)
        threading.Thread(target=compile).start()
        assert midway.wait(PATIENCE)
        if not (child := os.fork()):
            signal.alarm(PATIENCE)
            os._exit(not compile().cubin)
        assert os.waitpid(child, 0)[1] == 0
    """)
