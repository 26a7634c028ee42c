// Asks the toolkit's own calculator. Each line of input gives a device, a kernel and a launch; each of output, blocks.
#include <cstdio>
#include <cuda_occupancy.h>

int main() {
  cudaOccDeviceProp device;
  cudaOccFuncAttributes kernel;
  cudaOccDeviceState state;
  int threads;
  size_t dynamic;
  device.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
  device.regsPerMultiprocessor = 65536;
  device.warpSize = 32;
  device.sharedMemPerBlock = 48 << 10;
  device.numSms = 1;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  while (scanf("%d %d %d %d %zu %zu %zu %d %zu %d %d %zu", &device.computeMajor, &device.computeMinor,
               &device.maxThreadsPerMultiprocessor, &device.regsPerBlock, &device.sharedMemPerMultiprocessor,
               &device.sharedMemPerBlockOptin, &device.reservedSharedMemPerBlock, &kernel.numRegs,
               &kernel.sharedSizeBytes, &kernel.numBlockBarriers, &threads, &dynamic) == 12) {
    cudaOccResult result;
    kernel.maxDynamicSharedSizeBytes = dynamic;
    bool failed = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, dynamic);
    printf("%d\n", failed ? -1 : result.activeBlocksPerMultiprocessor);
  }
}
