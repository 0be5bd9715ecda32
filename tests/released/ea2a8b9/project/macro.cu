#define H "value.h"
#include H
__global__ void k(int* p) { *p = V; }
