"""Stand-ins for the standard headers, which NVRTC lacks and users' kernels include."""

_FLOAT_MACROS = {
    "FLT_MAX": "0x1.fffffep127f",
    "FLT_MIN": "0x1p-126f",
    "FLT_EPSILON": "0x1p-23f",
    "DBL_MAX": "0x1.fffffffffffffp1023",
    "DBL_MIN": "0x1p-1022",
    "DBL_EPSILON": "0x1p-52",
}
_MATH_MACROS = {
    "INFINITY": "__builtin_huge_valf()",
    "NAN": '__builtin_nanf("")',
    "M_E": "2.718281828459045",
    "M_LN2": "0.6931471805599453",
    "M_LOG2E": "1.4426950408889634",
    "M_PI": "3.141592653589793",
    "M_2_SQRTPI": "1.1283791670955126",
    "M_SQRT2": "1.4142135623730951",
    "M_SQRT1_2": "0.7071067811865476",
}
_MACROS = {"cfloat": _FLOAT_MACROS, "cmath": _MATH_MACROS}

_C_NAMES = ("assert", "float", "limits", "math", "stddef", "stdint")
_CPP_NAMES = ("array", "cstdlib", "functional", "limits", "tuple", "type_traits", "utility")


def _from_libcudacxx(name: str) -> str:
    macros = _MACROS.get(name, {}).items()
    return (
        f"#include <cuda/std/{name}>\n"
        "namespace cuda { namespace std {} }\n"
        "namespace std { using namespace ::cuda::std; }\n"
    ) + "".join(f"#ifndef {macro}\n#define {macro} {value}\n#endif\n" for macro, value in macros)


STD_HEADERS = {
    **{name: _from_libcudacxx(name) for name in (*_CPP_NAMES, *(f"c{c}" for c in _C_NAMES))},
    **{f"{name}.h": f"#include <c{name}>\n" for name in _C_NAMES},
    # NVRTC itself declares what device code can use of these.
    **dict.fromkeys(("stdbool.h", "stdio.h", "stdlib.h", "string.h"), "\n"),
    "cstdio": "namespace std { using ::printf; }\n",
    "cstring": "namespace std { using ::memcpy; using ::memset; }\n",
}
