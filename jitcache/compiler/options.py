"""Takes options as people write them for nvcc, and gives them to NVRTC."""

import re
from collections.abc import Iterable, Iterator

from ..errors import UsageError
from ..variant import PLACEHOLDER

# Options that would get around the key or give no cubin, and what to say of them.
_REFUSED = {
    r"-I|--?include-path|-isystem|--system-include": "use include_dirs",
    r"--?(arch|gpu-architecture|gencode|generate-code|code|gpu-code)\b": "pass arch when compiling",
    r"--?(\w+-)?pch\b": "precompiled headers can serve stale code",
    r"--?(optix-ir|ptx)(=|$)": "it gives no cubin",
    r"--?(dlto|dlink-time-opt)(=|$)": "it gives no cubin, but for a Module with link=",
    r"--?(optf|options-file)\b": "list the file's options themselves",
}

_FOR_THE_HOST = r"Xcompiler|compiler-options|Xlinker|linker-options|Xfatbin|ccbin|compiler-bindir"
_FOR_THE_DRIVER = r"t|threads|x|O|optimize|cudart|default-stream"
_TAKES_A_VALUE = re.compile(
    rf"--?({_FOR_THE_HOST}|{_FOR_THE_DRIVER}|Xptxas|ptxas-options|Xcudafe|std|maxrregcount|rdc"
    r"|relocatable-device-code|include|pre-include|diag-(suppress|warn|error)|Werror|fmad|ftz"
    r"|prec-div|prec-sqrt|D|define-macro|U|undefine-macro)"
)

# These mean nothing to device code, or ask for what NVRTC does anyway.
_NO_EFFECT = re.compile(
    rf"--?({_FOR_THE_HOST}|{_FOR_THE_DRIVER})=.*|-O\d|-[lL][^=]*(?<!-lineinfo)|--?(g|debug|c"
    r"|compile|cubin|shared|fPIC|m64|(expt-)?extended-lambda|expt-relaxed-constexpr|res-usage"
    r"|resource-usage|forward-unknown-to-host-(compiler|linker)|compress-mode=.*|Wreorder"
    r"|static-global-template-stub=.*|device-entity-has-hidden-visibility=.*|Wall|Wextra"
    r"|Wno-deprecated-(declarations|gpu-targets)|Werror=cross-execution-space-call)",
    re.DOTALL,
)

SEPARATE_COMPILATION = re.compile(
    r"--?((rdc|relocatable-device-code)[= ]true|dc|device-c|ewp|extensible-whole-program)"
)
LINK_TIME_OPTIMISATION = re.compile(r"--?(dlto|dlink-time-opt)")
EXTERN_VARIABLE = "--diag-error=20044"  # else it warns, and defines the variable as zero


def checked_option(option: object) -> str:
    if not isinstance(option, str) or "\0" in option:
        raise UsageError(f"the option {option!r} is not a string of text")
    for pattern, reason in _REFUSED.items():
        if re.match(pattern, option.strip()):
            raise UsageError(f"the option {option!r} is not allowed: {reason}")
    if PLACEHOLDER.search(option):
        raise UsageError(f"the option {option!r} holds a placeholder: use defines for those")
    return option


def checked_link_option(option: object) -> str:
    is_lto = isinstance(option, str) and LINK_TIME_OPTIMISATION.fullmatch(option)
    return str(option) if is_lto else checked_option(option)


def for_nvrtc(options: Iterable[str]) -> Iterator[str]:
    """Yield the options that bear on the cubin. What is not known here is left to NVRTC."""
    for option in joined(options):
        if SEPARATE_COMPILATION.fullmatch(option):
            yield EXTERN_VARIABLE  # compiled whole, since an unlinked object cannot be launched
        elif re.fullmatch(r"--?std=c\+\+(03|11|14)", option):
            yield "-std=c++17"
        elif re.fullmatch(r"--?Werror=all-warnings", option):
            yield from ("-Xcudafe", "--promote_warnings")
        elif passed_on := re.fullmatch(r"(?:-Xptxas|--ptxas-options)=(.*)", option):
            yield from (f"--ptxas-options={it}" for it in re.split(r",(?=-)", passed_on[1]))
        elif option.startswith("-Xcudafe="):
            yield from option.split("=", 1)
        elif not (_NO_EFFECT.fullmatch(option) or LINK_TIME_OPTIMISATION.fullmatch(option)):
            yield option


def joined(options: Iterable[str]) -> Iterator[str]:
    """Spell `-std c++20` as `-std=c++20`, whether it came as one string or two."""
    rest = iter(options)
    for option in rest:
        name, _, value = option.strip().partition(" ")
        if _TAKES_A_VALUE.fullmatch(name):
            value = value.strip() or next(rest, "")
            yield f"{name}{'' if name in ('-D', '-U') else '='}{value}"
        else:
            yield option
