"""Two kernels have one `code_digest` if, and only if, launching them does the same."""

import pytest

pytestmark = pytest.mark.release

SCALE = 'extern "C" __global__ void ATTRIBUTE k(float *x) { x[blockIdx.x * 128 + threadIdx.x] *= 2; }'
# It has many kinds of attribute: it calls the driver's functions, spills, jumps through a table and waits at a barrier.
BUSY = """extern "C" __global__ void __launch_bounds__(1024, 2) NAME(float *x, int i, cudaTextureObject_t texture) {
  float kept[40];
  for (int j = 0; j < 40; j++) kept[j] = x[j * i];
  __syncthreads();
  switch (i) { case 0: x[1] = 2; break; case 1: x[9]++; break; case 2: x[11]--; break; case 3: x[5] *= 3; }
  free(malloc(atomicAdd(x, tex1Dfetch<float>(texture, __shfl_sync(~0u, i, 1)))));
  for (int j = 0; j < 40; j++) x[j] *= kept[39 - j];
}"""


@pytest.fixture(params=["sm_80", "sm_90", "sm_100", "sm_120"])
def arch(request, pool):
    if request.param not in pool.nvrtc.architectures:
        pytest.skip(f"this NVRTC lacks {request.param}")
    return request.param


def digest(pool, source, arch, name="k", **fields):
    return pool.compile(source, arch=arch, **fields).kernels[name].code_digest


def test_each_launch_attribute_changes_it(pool, arch, needs):
    attributes = ["", "__launch_bounds__(128)", "__launch_bounds__(256)"]
    if arch != "sm_80":
        attributes += [f"__cluster_dims__({dims})" for dims in ("1, 1, 1", "2, 1, 1", "1, 2, 1")]
    if arch != "sm_80" and needs.version >= (12, 9):
        attributes += ["__launch_bounds__(128, 1, 2)", "__launch_bounds__(128, 1, 4)", "__cluster_dims__()"]
    if arch != "sm_80" and needs.version >= (13, 0):
        attributes += [f"__block_size__({dims})" for dims in ("(128, 1, 1)", "(64, 2, 1)", "(128, 1, 1), (2, 1, 1)")]
    digests = {digest(pool, SCALE.replace("ATTRIBUTE", attribute), arch) for attribute in attributes}
    assert len(digests) == len(attributes)


def test_the_layout_of_the_parameters_changes_it(pool, arch):
    layouts = "int, int", "long"
    assert len({digest(pool, f"__global__ void k({parameters}) {{}}", arch) for parameters in layouts}) == 2


def test_a_limit_on_registers_that_is_not_reached_leaves_it(pool, arch):
    plain = SCALE.replace("ATTRIBUTE", "")
    assert len({digest(pool, plain, arch, options=[f"--maxrregcount={limit}"]) for limit in (64, 128)}) == 1
    bounded = (SCALE.replace("ATTRIBUTE", f"__launch_bounds__(128, {blocks})") for blocks in (2, 4))
    assert len({digest(pool, source, arch) for source in bounded}) == 1


@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_names_other_kernels_and_line_tables_leave_it(pool, arch, options):
    alone = digest(pool, BUSY.replace("NAME", "k"), arch, options=options)
    among = "__global__ void before() {}\n" + BUSY.replace("NAME", "longer_name") + "__global__ void later() {}"
    assert digest(pool, among, arch, "longer_name", options=[*options, "-lineinfo"]) == alone
