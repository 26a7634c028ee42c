"""Makes Kernel Tuner 1.5 compile in a pool, ahead of its measurements, for its cuda-python backend."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, cast

from nvrtcpool_worker.common.flags import for_ptxas, parse, values

from .. import Binary, CompileError, ConfigError, Job, Outcome, Pool
from ._seam import Seam, loaded_nvrtc, split_arch

__all__ = ["install", "uninstall"]

_seam = Seam("kernel_tuner", "1.5")
_log = logging.getLogger("nvrtcpool")


def install(pool: Pool | None = None) -> None:
    """The pool is paused during each measurement. A configuration that does not compile is recorded as failed."""
    uninstall()
    backend = _seam.module("kernel_tuner.backends.nvcuda")
    functions = _seam.require(backend, "CudaFunctions")
    interface = _seam.require(_seam.module("kernel_tuner.core"), "DeviceInterface")
    runner = _seam.require(_seam.module("kernel_tuner.runners.sequential"), "SequentialRunner")
    _seam.require(functions, "compile", "self", "kernel_instance")
    _seam.require(interface, "create_kernel_instance", "self", "kernel_source", "kernel_options", "params", "verbose")
    for helper in ("to_valid_nvrtc_gpu_arch_cc", "find_cuda_home", "cuda_error_check", "driver"):
        _seam.require(backend, helper)
    plain_run = _seam.require(runner, "run", "self", "parameter_space", "tuning_options")
    plain_benchmark = _seam.require(interface, "benchmark")
    _seam.require(backend, "nvrtc").nvrtcVersion()  # which loads the library
    tuner = _Tuner(_seam.pool(pool, loaded_nvrtc()), backend)

    def compile(self: Any, kernel_instance: Any) -> Any:
        return tuner.load(self, kernel_instance)

    def run(self: Any, parameter_space: Iterable[Any], tuning_options: Any) -> Any:
        batch = list(parameter_space)
        # Further source files are written under random names for each instance, so they cannot be made twice.
        if not isinstance(self.dev.dev, functions) or len(self.kernel_source.kernel_sources) > 1:
            return plain_run(self, batch, tuning_options)
        with closing(tuner.compile_ahead(self, batch, tuning_options)):
            return plain_run(self, batch, tuning_options)

    def benchmark(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with tuner.pool.paused():
            return plain_benchmark(self, *arguments, **keywords)

    _seam.replace(functions, "compile", compile)
    _seam.replace(runner, "run", run)
    _seam.replace(interface, "benchmark", benchmark)


def uninstall() -> None:
    _seam.restore()


class _Batch:
    """The outcomes of a batch, in the order in which the runner will ask for them. It may skip some, or ask twice."""

    def __init__(self, outcomes: Generator[Outcome, None, None]) -> None:
        self._outcomes = outcomes
        self._current: Outcome | None = None

    def outcome_of(self, job: Job) -> Outcome | None:
        if self._current is None or self._current.job.tag != job.tag:
            self._current = next((outcome for outcome in self._outcomes if outcome.job.tag == job.tag), None)
        return self._current if self._current and self._current.job == job else None

    def close(self) -> None:
        self._outcomes.close()
        self._current = None


class _Tuner:
    def __init__(self, pool: Pool, backend: Any) -> None:
        self.pool, self._backend = pool, backend
        self._batch: _Batch | None = None

    def compile_ahead(self, runner: Any, batch: list[Any], tuning_options: Any) -> _Batch:
        self._batch = _Batch(self.pool.map(self._jobs(runner, batch, tuning_options)))
        return self._batch

    def load(self, device: Any, instance: Any) -> Any:
        """As `CudaFunctions.compile`, but it loads a cubin: a driver that assembles PTX can crash its caller."""
        try:
            binary = self._binary(self._job(device, instance), f"sm_{device.cc}")
        except ConfigError:  # a refused flag is a CompileError too, and would fail every configuration
            raise
        except CompileError as error:
            expected = "uses too much shared data" in error.log  # which Kernel Tuner, too, skips in silence
            _log.log(logging.INFO if expected else logging.WARNING, "%s failed: %s", instance.params, error)
            return None
        driver, symbol = self._backend.driver, binary.lowered_names[instance.name]
        device.current_module = self._checked(driver.cuModuleLoadData(binary.cubin))
        device.func = self._checked(driver.cuModuleGetFunction(device.current_module, symbol.encode()))
        registers = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        device.num_regs = self._checked(driver.cuFuncGetAttribute(registers, device.func))
        return device.func

    def _checked(self, returned: tuple[Any, Any]) -> Any:
        self._backend.cuda_error_check(returned[0])
        return returned[1]

    def _binary(self, job: Job, arch: str) -> Binary:
        outcome = self._batch.outcome_of(job) if self._batch else None
        if outcome and outcome.error:
            raise outcome.error
        binary = outcome.binary if outcome and outcome.binary else self.pool.compile(job)
        if binary.arch.rstrip("af") == arch:
            return binary
        flags = parse(cast("Sequence[str]", job.options))
        options = [f"--ptxas-options={word}" for word in for_ptxas(flags)]
        cubin = self.pool.link([binary.ptx or b""], arch=arch, options=options).cubin
        return Binary(arch=arch, cubin=cubin, lowered_names=binary.lowered_names)

    def _jobs(self, runner: Any, batch: list[Any], tuning_options: Any) -> Iterator[Job]:
        for config in batch:
            if ",".join(map(str, config)) in (tuning_options.cache or ()):
                continue
            params = dict(zip(tuning_options.tune_params, config, strict=True))
            try:
                instance = runner.dev.create_kernel_instance(runner.kernel_source, runner.kernel_options, params, False)
            except Exception:  # the runner will meet it too, once it has measured all that come before
                return
            if hasattr(instance, "kernel_string"):  # else the configuration is invalid
                yield self._job(runner.dev.dev, instance)

    def _job(self, device: Any, instance: Any) -> Job:
        flags, arch = split_arch([str(option) for option in device.compiler_options])
        if not values(parse(flags), "std"):
            flags.append("--std=c++11")
        if home := self._backend.find_cuda_home():
            flags.append(f"-I{home}/include")
        arch = arch or f"compute_{self._backend.to_valid_nvrtc_gpu_arch_cc(device.cc)}"
        if arch.rstrip("af") == f"compute_{device.cc}":
            # The driver assembles PTX for its own chip, which from sm_90 allows over 48 KiB of static shared memory.
            flags += [f"--ptxas-options=--gpu-name=sm_{device.cc}a"] * (int(device.cc) >= 90)
            arch = arch.replace("compute_", "sm_")
        return Job(
            instance.kernel_string,
            name="CUDAProgram",
            arch=arch,
            options=flags,
            name_expressions=[instance.name],
            tag=[str(value) for value in instance.params.values()],
        )
