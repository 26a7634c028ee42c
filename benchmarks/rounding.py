"""Which expressions give other bits at a lower level of optimisation. It needs a GPU, and CuPy."""

import cupy as cp

import nvrtcpool

COUNT = 4096
SOURCE = """
__device__ float f(float a, float b) { return a * b; }
extern "C" __global__ void k(const float *x, float *o) {
  int i = blockIdx.x * 128 + threadIdx.x;
  float a = x[i], b = x[4096 + i], c = x[8192 + i], r;
  %s
  o[i] = r;
}"""
BODIES = (
    "r = a * b + c;",
    "r = a * b + c * a;",
    "r = a * b - c * c + a / b;",
    "float t = a * b; if (c > 0) r = t + c; else r = t - a * c;",
    "float t = a * b; r = c; if (c > 0.5f) r = t + c;",
    "r = sqrtf(a * a + b * b) + c;",
    "r = 0; for (int j = 0; j < 8; j++) r += x[(i + j) % 4096] * b;",
    "r = expf(a) * b + logf(fabsf(c) + 1);",
    "r = sinf(a) * cosf(b) + c;",
    "float t = a * b; r = (t + c) * (t - c);",
    "r = (float)((double)a * b + c);",
    "r = f(a, b) + c;",
    "float t = a * b; r = 0; for (int j = 0; j < (i & 3); j++) r = t + x[j];",
    "r = a * 3.f + b * 5.f + c * 7.f;",
    "r = -(a * b) - c;",
    "r = a * b * c + 1.f;",
)


def bits(body, options, inputs):
    module, outputs = cp.cuda.Module(), cp.zeros(COUNT, cp.uint32)
    module.load(nvrtcpool.compile(SOURCE % body, options=options).cubin)
    module.get_function("k")((COUNT // 128,), (128,), (inputs, outputs))
    return outputs.get().tobytes()


def main():
    inputs = cp.random.default_rng(0).standard_normal(3 * COUNT, cp.float32)
    for common in ([], ["--fmad=false"]):
        for flag in ("-Xptxas=-O1", "-Ofc=min", "-Ofc=mid", "-Xptxas=-O0", "-Ofc=max"):
            differ = sum(bits(body, common, inputs) != bits(body, [*common, flag], inputs) for body in BODIES)
            print(*common, f"{flag}: {differ} of {len(BODIES)} differ")


if __name__ == "__main__":
    main()
