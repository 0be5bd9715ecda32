__constant__ float ceiling = 6.0f;

__device__ float activate(float x) { return fminf(fmaxf(x, 0.0f), ceiling); }
