// A half-precision GEMM from CUTLASS, for sm_80. It needs -default-device, and the macros TILE_M, TILE_N and STAGES.
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm_universal.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

using namespace cutlass;
using Gemm = gemm::kernel::DefaultGemmUniversal<
    half_t, layout::RowMajor, ComplexTransform::kNone, 8,
    half_t, layout::ColumnMajor, ComplexTransform::kNone, 8,
    half_t, layout::RowMajor, float, arch::OpClassTensorOp, arch::Sm80,
    gemm::GemmShape<TILE_M, TILE_N, 32>, gemm::GemmShape<TILE_M / 2, TILE_N / 2, 32>, gemm::GemmShape<16, 8, 16>,
    epilogue::thread::LinearCombination<half_t, 8, float, float>,
    gemm::threadblock::GemmIdentityThreadblockSwizzle<>, STAGES, arch::OpMultiplyAdd>::GemmKernel;

// Only the compiler knows these. A sweep reads them from the cubin.
__constant__ int smem = sizeof(Gemm::SharedStorage);
__constant__ int threads = Gemm::kThreadCount;

extern "C" __global__ void multiply(Gemm::Params params) {
  extern __shared__ char storage[];
  Gemm::invoke(params, *reinterpret_cast<Gemm::SharedStorage *>(storage));
}
