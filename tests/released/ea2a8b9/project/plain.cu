#include <stdint.h>
#include "near.h"
#include <far.h>
#if __has_include("optional.h")
#include "optional.h"
#endif
#define V (NEAR + FAR)
__global__ void k(int* p) { *p = V; }
