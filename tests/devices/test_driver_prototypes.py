"""Our own declarations of the driver APIs, against the vendors' headers where those are installed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.devices.fake_cuda import COMPILER

OURS = Path(__file__).parents[2] / "_native" / "devices"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")

SAME_CALL = """
#include <type_traits>
// An enumeration travels as an int.
template <class T> struct Plain { using type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> struct Plain<T*> { using type = typename Plain<T>::type*; };
template <class R, class... A> struct Plain<R(A...)> {
    using type = typename Plain<R>::type(typename Plain<A>::type...);
};
template <class Ours, class Theirs> constexpr bool same = std::is_same_v<Ours, typename Plain<Theirs>::type>;
"""


def compile_checks(source, *flags):
    command = [*COMPILER, "-std=c++17", "-fsyntax-only", f"-I{OURS}", *flags, "-x", "c++", "-"]
    done = subprocess.run(command, input=SAME_CALL + source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_cuda():
    if not (TOOLKIT / "cudaTypedefs.h").exists():
        pytest.skip(f"there is no CUDA toolkit in {TOOLKIT.parent}")
    if int(re.search(r"#define CUDA_VERSION (\d+)", (TOOLKIT / "cuda.h").read_text())[1]) < 12080:
        pytest.skip("the toolkit is older than some of the error codes")
    typedefs = (TOOLKIT / "cudaTypedefs.h").read_text()
    table = (OURS / "cuda_api.h").read_text().split("#define CUDA_FUNCTIONS")[1].split("\n\n")[0]
    wanted = dict.fromkeys([*re.findall(r"X\((\w+)", table), "DriverGetVersion", "GetProcAddress"], 12000)
    assert "MemAlloc" in wanted
    source = """
        #include <cudaTypedefs.h>
        #include "cuda_api.h"
        #define CONSTANT(prefix, name, value) static_assert(prefix##name == value);
        #define ERROR(name, value) static_assert(CUDA_ERROR_##name == value);
        CUDA_CONSTANTS(CONSTANT)
        CUDA_STICKY_ERRORS(ERROR)
        static_assert(cuda::API_VERSION == 12000);
    """
    for name, asked in wanted.items():
        # The driver gives the newest form that is no newer than the version asked for.
        given = max(int(v) for v in re.findall(rf"\*PFN_cu{name}_v(\d+)\)", typedefs) if int(v) <= asked)
        source += f"static_assert(same<decltype(cuda::Api::{name}), PFN_cu{name}_v{given}>);\n"
    compile_checks(source, f"-I{TOOLKIT}")


def test_opencl():
    if not Path("/usr/include/CL/cl.h").exists():
        pytest.skip("the OpenCL headers are not installed (Debian: opencl-c-headers)")
    source = """
        #include <CL/cl_ext.h>
        #include "opencl_api.h"
        #define CONSTANT(name, value) static_assert(CL_##name == value);
        #define FUNCTION(result, name, ...) static_assert(same<decltype(Api::name), decltype(&cl##name)>);
        using opencl::Api;
        OPENCL_CONSTANTS(CONSTANT)
        OPENCL_ERRORS(CONSTANT)
        OPENCL_FUNCTIONS(FUNCTION)
    """
    compile_checks(source, "-DCL_TARGET_OPENCL_VERSION=120")
