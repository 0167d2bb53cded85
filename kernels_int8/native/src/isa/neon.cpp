// NEON without dot products.
#include "neon.h"

const int8::Backend int8::kNeon = make_backend<WideningDot>("neon", 0, true);
