"""Maps the source folders to packages and builds the native extensions."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support import cpu, cuda, npu
from build_support.extension import BuildWithNinja

setup(
    packages=[
        *find_packages(include=["apex_adapt", "apex_adapt.*", "apex_adapt_cli*"]),
        "apex_adapt_backends",
        *(f"apex_adapt_backends.{name}" for name in find_packages("backends")),
        "apex_adapt_npu_kernels",
        "apex_adapt_profiles",
    ],
    package_dir={
        "apex_adapt": "apex_adapt",
        "apex_adapt_backends": "backends",
        "apex_adapt_npu_kernels": "csrc_npu/kernels",
        "apex_adapt_profiles": "configs",
    },
    package_data={"apex_adapt": ["py.typed", "profiler/*.css"], "apex_adapt_profiles": ["*.yaml"]},
    include_package_data=False,
    ext_modules=[*cpu.extensions(), *cuda.extensions(), *npu.extensions()],
    setup_requires=cuda.build_requirements(),
    cmdclass={"build_ext": BuildWithNinja},
)
