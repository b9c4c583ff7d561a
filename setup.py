"""Compiles the core. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE = Path("_native")
HEADERS = [str(path) for pattern in ("*.h", "*.pxd") for path in sorted(NATIVE.glob(pattern))]

extensions = [
    Extension(
        f"_native.{source.stem}",
        [str(source)],
        include_dirs=[str(NATIVE)],
        depends=HEADERS,
        define_macros=[("CYTHON_INLINE", "inline __attribute__((always_inline))")],
        # CFLAGS comes earlier on the command line, so a level given there must not be repeated.
        extra_compile_args=[]
        if "-O" in os.environ.get("CFLAGS", "")
        else ["-O2", "-g0", "-fno-plt"],
    )
    for source in sorted(NATIVE.glob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "binding": False,
            "auto_pickle": False,
            "cdivision": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
