"""Builds every .pyx under _native/ as a module of aiotensor._native."""

import os
import shlex
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Cython finds a .pxd by its package path, so the sources are named through the link in runtime/.
NATIVE = Path("runtime/aiotensor/_native")
HEADERS = [str(path) for path in sorted(NATIVE.rglob("*.h"))]
JOBS = os.cpu_count() or 1
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-pthread",
    "-ffp-contract=off",  # a fused multiply-add rounds once where NumPy rounds twice
    "-Wno-unused-function",  # Cython writes converters for structs that it then does not call
    *shlex.split(os.environ.get("CXXFLAGS", "")),  # again, so that they have the last word
]


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.relative_to("runtime").with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=[str(NATIVE)],
        depends=[header for header in HEADERS if Path(header).parent == source.parent],
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
    )


class TranslateAndBuild(build_ext):
    """Cython runs only here, so that making an sdist or reading the metadata does not wait for it."""

    command_name = "build_ext"  # or an editable build finds no options for it, and uses one core

    def run(self) -> None:
        translations = cythonize(
            self.extensions,
            build_dir="build/cython",
            include_path=["runtime"],
            nthreads=JOBS,
            compiler_directives={
                "language_level": 3,
                "boundscheck": False,
                "wraparound": False,
                "cdivision": True,
                "auto_pickle": False,
                "c_string_encoding": "utf-8",
            },
        )
        for module, translated in zip(self.extensions, translations, strict=True):
            vars(module).update(vars(translated))  # in place, since setuptools has noted these objects
        super().run()


if __name__ == "__main__":
    setup(
        ext_modules=[extension(source) for source in sorted(NATIVE.rglob("*.pyx"))],
        cmdclass={"build_ext": TranslateAndBuild},
        options={"build_ext": {"parallel": JOBS}},
    )
