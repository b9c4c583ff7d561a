"""Compiles the core and installs the start-up hook. Everything else is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Command, Extension, setup

NATIVE = Path("_native")
HEADERS = [str(path) for pattern in ("*.h", "*.pxd") for path in sorted(NATIVE.glob(pattern))]
HOOK = "export/cli/startup/pipespan.pth"


class InstallHook(Command):
    """Puts the hook at the top of site-packages, the only place where Python reads it.

    It stands in for `install_data`, which runs for a wheel and for an editable install alike.
    """

    def initialize_options(self):
        self.install_dir = None

    def finalize_options(self):
        self.set_undefined_options("install", ("install_lib", "install_dir"))

    def run(self):
        self.mkpath(self.install_dir)
        self.copy_file(HOOK, self.install_dir)

    def get_outputs(self):
        return [os.path.join(self.install_dir, os.path.basename(HOOK))]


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
    data_files=[HOOK],
    cmdclass={"install_data": InstallHook},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
