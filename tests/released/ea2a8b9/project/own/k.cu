#include "math.h"
#ifndef V
#define V 1
#endif
__global__ void k(int* p) { *p = V; }
