#define H "later.h"
#if __has_include(H)
#include H
#else
#define V 1
#endif
__global__ void k(int* p) { *p = V; }
