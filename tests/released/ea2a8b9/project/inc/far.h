#include "../near.h"
#define FAR 10
