__global__ void child(int *o) { *o = 42; }
extern "C" __global__ void parent(int *o) { child<<<1, 1>>>(o); }
