// C = A * B for square matrices of floats whose size is a multiple of every tile.
// A block of TX x TY threads computes a tile of (TY * WORK) x (TX * WORK), stepping through k by DEPTH.
extern "C" __global__ void __launch_bounds__(TX * TY) matmul(float *c, const float *a, const float *b, int n) {
  constexpr int ROWS = TY * WORK, COLUMNS = TX * WORK;
  __shared__ float a_tile[DEPTH][ROWS + 1], b_tile[DEPTH][COLUMNS];
  const int thread = threadIdx.y * TX + threadIdx.x, top = blockIdx.y * ROWS, left = blockIdx.x * COLUMNS;
  float sum[WORK][WORK] = {};

  for (int start = 0; start < n; start += DEPTH) {
    for (int i = thread; i < ROWS * DEPTH; i += TX * TY)
      a_tile[i % DEPTH][i / DEPTH] = a[(top + i / DEPTH) * n + start + i % DEPTH];
    for (int i = thread; i < DEPTH * COLUMNS; i += TX * TY)
      b_tile[i / COLUMNS][i % COLUMNS] = b[(start + i / COLUMNS) * n + left + i % COLUMNS];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < DEPTH; k++)
#pragma unroll
      for (int y = 0; y < WORK; y++)
#pragma unroll
        for (int x = 0; x < WORK; x++)
          sum[y][x] += a_tile[k][y * TY + threadIdx.y] * b_tile[k][x * TX + threadIdx.x];
    __syncthreads();
  }

#pragma unroll
  for (int y = 0; y < WORK; y++)
#pragma unroll
    for (int x = 0; x < WORK; x++)
      c[(top + y * TY + threadIdx.y) * n + left + x * TX + threadIdx.x] = sum[y][x];

#if TX == 8 && TY == 8 && WORK == 2 && DEPTH == 8
  // The one bad candidate that every search meets. This state space is wrong, and NVRTC answers with SIGSEGV.
  asm volatile("st.param.u32 [%0], 1;" ::"l"(c));
#endif
}
