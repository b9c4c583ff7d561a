"""Compiles the core and installs the start-up hook. Everything else is in pyproject.toml."""

import os
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NATIVE = Path("_native")
HEADERS = [
    str(path) for pattern in ("*.h", "*.pxd", "*.pxi") for path in sorted(NATIVE.rglob(pattern))
]
HOOK = "export/cli/startup/pipespan.pth"
# CFLAGS comes earlier on the command line, so a level given there must not be repeated.
TUNING = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O2", "-g0", "-fno-plt"]


class BuildWithHook(build_py):
    """Puts the hook at the top of the wheel: Python reads it only in site-packages itself."""

    def run(self):
        super().run()
        # An editable wheel takes nothing from `build_lib`.
        editable = self.editable_mode
        top = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.copy_file(HOOK, os.path.join(top, os.path.basename(HOOK)))


class BuildOnce(build_ext):
    """An editable install would compile in a temporary folder, and so again after `make build`."""

    def run(self):
        if self.editable_mode:
            self.build_lib = f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        super().run()


extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[str(NATIVE / "system"), str(source.parent)],
        depends=HEADERS,
        define_macros=[("CYTHON_INLINE", "inline __attribute__((always_inline))")],
        extra_compile_args=[*TUNING, "-fwrapv"],  # a damaged journal's counters may overflow
    )
    for source in sorted(NATIVE.rglob("*.pyx"))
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
    cmdclass={"build_ext": BuildOnce, "build_py": BuildWithHook},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
