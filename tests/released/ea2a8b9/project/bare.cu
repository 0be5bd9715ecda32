constexpr float HALF = 0.5f;
#ifndef V
#define V 1
#endif
__global__ void k(int* p) { assert(*p); }
