"""Stand-ins for the standard headers, which NVRTC lacks and code written for nvcc includes.

They come last on the search path, so a project's own header of the same name wins.
"""

import math

_FLOAT_MACROS = {
    "FLT_MAX": "0x1.fffffep127f",
    "FLT_MIN": "0x1p-126f",
    "FLT_TRUE_MIN": "0x1p-149f",
    "FLT_EPSILON": "0x1p-23f",
    "FLT_MANT_DIG": "24",
    "FLT_MIN_EXP": "(-125)",
    "FLT_MAX_EXP": "128",
    "DBL_MANT_DIG": "53",
    "DBL_MIN_EXP": "(-1021)",
    "DBL_MAX_EXP": "1024",
    "DBL_MAX": "0x1.fffffffffffffp1023",
    "DBL_MIN": "0x1p-1022",
    "DBL_TRUE_MIN": "0x1p-1074",
    "DBL_EPSILON": "0x1p-52",
}
_MATH_MACROS = {
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VALF": "INFINITY",
    "HUGE_VAL": "double(INFINITY)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "M_E": repr(math.e),
    "M_LN2": "0.6931471805599453",
    "M_LN10": "2.302585092994046",
    "M_LOG2E": "1.4426950408889634",
    "M_LOG10E": "0.4342944819032518",
    "M_PI": repr(math.pi),
    "M_PI_2": repr(math.pi / 2),
    "M_PI_4": repr(math.pi / 4),
    "M_1_PI": "0.3183098861837907",
    "M_2_PI": "0.6366197723675814",
    "M_2_SQRTPI": "1.1283791670955126",
    "M_SQRT2": "1.4142135623730951",
    "M_SQRT1_2": "0.7071067811865476",
}
_FORMAT_MACROS = {
    f"PRI{letter}{bits}": f'"{"ll" * (bits == 64)}{letter}"'
    for letter in "diouxX"
    for bits in (8, 16, 32, 64)
}
_SYSTEM_TYPES = {
    "uint": "unsigned int",
    "ushort": "unsigned short",
    "ulong": "unsigned long",
    "ssize_t": "long",
}

_FROM_LIBCUDACXX = """
    algorithm array atomic barrier bit bitset cfloat charconv chrono climits cmath complex concepts
    cstddef cstdint cstdlib ctime expected functional initializer_list iterator latch limits mdspan
    memory new numbers numeric optional random ranges ratio semaphore source_location span
    string_view tuple type_traits utility variant
"""
_C_SPELLINGS = "float inttypes limits math stddef stdint time"

# Of these, device code can use nothing, or only what NVRTC declares by itself.
_EMPTY = """
    any cctype cerrno codecvt compare condition_variable csignal cstdarg ctype.h cwchar deque
    dlfcn.h errno.h exception fcntl.h filesystem format forward_list future
    list locale malloc.h map memory.h mutex omp.h pthread.h queue
    regex set shared_mutex signal.h stack stdarg.h stdbool.h stdexcept stdio.h stdlib.h
    string string.h strings.h sys/mman.h sys/stat.h sys/time.h system_error thread
    typeindex typeinfo unistd.h unordered_map unordered_set valarray vector version
"""

# Unlike other headers, it takes effect each time that it is included.
_ASSERT = """#undef assert
#ifdef NDEBUG
#define assert(...) (static_cast<void>(0))
#else
#define assert(...) ((__VA_ARGS__) ? static_cast<void>(0) : \\
  __assertfail(#__VA_ARGS__, __FILE__, __LINE__, __PRETTY_FUNCTION__, sizeof(char)))
#endif
"""

# Headers of device code often print their types on the host. These declarations let that compile.
# Nothing defines them, so a kernel that uses one fails to build.
_STREAM_HEADERS = "fstream iomanip ios iosfwd iostream istream ostream sstream streambuf"
_STREAMS = """#pragma once
namespace std {
template <class _Char, class _Traits = void> struct basic_istream;
template <class _Char, class _Traits = void> struct basic_ostream {
  template <class _Tp> __device__ basic_ostream& operator<<(const _Tp&);
};
using istream = basic_istream<char>;
using ostream = basic_ostream<char>;
inline __device__ ostream cout, cerr;
inline constexpr char endl = 10;
}
"""

# CUB's own <cub/cub.cuh> also brings the device-wide algorithms, which are host code.
_CUB = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank "
    "radix_sort reduce scan store",
    "thread": "load operators reduce scan store",
    "warp": "exchange load merge_sort reduce scan store",
    "util": "ptx type",
}
REPLACEMENTS = {
    "cub/cub.cuh": "".join(
        f"#include <cub/{'' if scope == 'util' else scope + '/'}{scope}_{name}.cuh>\n"
        for scope, names in _CUB.items()
        for name in names.split()
    )
}
"""Searched after the project's folders, and before the toolchain's."""

# Templates that programs specialise, which a using-directive does not allow.
_SPECIALISED = {
    "numeric_limits": "limits",
    **dict.fromkeys(
        ("is_arithmetic", "is_floating_point", "is_integral", "is_signed", "is_unsigned"),
        "type_traits",
    ),
}


def _defines(macros: dict[str, str]) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {it}\n#endif\n" for name, it in macros.items())


def _from_libcudacxx(name: str) -> str:
    """Older releases have some of them only in part and under a private name, or not at all."""
    return (
        f"#if __has_include(<cuda/std/{name}>)\n#include <cuda/std/{name}>\n"
        f"#elif __has_include(<cuda/std/__{name}_>)\n#include <cuda/std/__{name}_>\n#endif\n"
        "namespace cuda { namespace std {} }\n"
        "namespace std { using namespace ::cuda::std; }\n"
    )


def _specialisable(name: str) -> str:
    derived = f"template <class _Tp> struct {name} : ::cuda::std::{name}<_Tp> {{}};"
    value = f"template <class _Tp> inline constexpr bool {name}_v = {name}<_Tp>::value;"
    return f"namespace std {{ {derived} {value * name.startswith('is_')} }}\n"


STD_HEADERS = {
    **dict.fromkeys(_EMPTY.split(), "namespace std {}\n"),
    **{name: _from_libcudacxx(name) for name in _FROM_LIBCUDACXX.split()},
    **{f"{name}.h": f"#include <c{name}>\n" for name in _C_SPELLINGS.split()},
    **dict.fromkeys(("assert.h", "cassert"), _ASSERT),
    **dict.fromkeys(_STREAM_HEADERS.split(), "#include <jitcache/streams.h>\n"),
    "jitcache/streams.h": _STREAMS,
    "cinttypes": "#include <cstdint>\n" + _defines(_FORMAT_MACROS),
    "cstdio": "namespace std { using ::printf; }\n",
    "cstring": "namespace std { using ::memcpy; using ::memset; }\n",
    "sys/types.h": "".join(f"typedef {it} {name};\n" for name, it in _SYSTEM_TYPES.items()),
    "jitcache/hash.h": "namespace std { template <class _Tp> struct hash; }\n",
    "jitcache/host_as_device.h": "#undef __host__\n#define __host__\n",
    "jitcache/math_macros.h": _defines(_MATH_MACROS),
    **{
        f"jitcache/{name}.h": f"#include <{header}>\n{_specialisable(name)}"
        for name, header in _SPECIALISED.items()
    },
}
STD_HEADERS["cfloat"] += _defines(_FLOAT_MACROS)
STD_HEADERS["cmath"] += _defines(_MATH_MACROS)

# What nvcc declares with no include, through the host's headers. Each pattern, and its header.
FREE_NAMES = {
    "|".join(_SYSTEM_TYPES): "sys/types.h",
    "|".join(_MATH_MACROS): "jitcache/math_macros.h",
    "|".join(_FLOAT_MACROS): "cfloat",
    r"u?int(_least|_fast)?(8|16|32|64|ptr|max)_t|(U?INT\d+|SIZE)_(MAX|MIN|C)": "cstdint",
    r"CHAR_BIT|([SU]?CHAR|U?SHRT|U?INT|U?L?LONG)_(MAX|MIN)": "climits",
    r"offsetof|nullptr_t|max_align_t": "cstddef",
    r"cuda(GridDependencySynchronize|TriggerProgrammaticLaunchCompletion)": (
        "cuda_device_runtime_api.h"
    ),
}
FREE_IN_STD = ("algorithm", "cmath", "cstddef", "cstdint", "limits", "type_traits", "utility")
