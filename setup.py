"""Builds the extension. Everything else is declared in pyproject.toml."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.include_dir()).parent
# -ffp-contract=off keeps scalar arithmetic the same on every CPU; the vector kernels ask for FMA themselves.
FLAGS = ["-std=c++17", "-O3", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-ffp-contract=off", "-pthread", "-Wno-psabi"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if os.environ.get("TORCHRL_SANITIZE") else []
FLAGS += [*SANITIZERS, "-O1", "-g1", "-fno-wrapv"] if SANITIZERS else ["-g0"]


class ParallelBuild(build_ext):
    """Compiles the sources side by side, and drops an old binary first so that a failed build cannot hide."""

    def run(self) -> None:
        for ext in self.extensions:  # with --inplace this is the checkout's binary, and below it is the build folder's
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            print("The kernels need GCC or Clang: installing with the torch references only.", file=sys.stderr)
            return
        Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "torchrl.ops._native",
            sources=sorted(str(path) for path in Path("csrc").rglob("*.cpp")),
            include_dirs=["csrc", *(str(NANOBIND / part) for part in ("include", "src", "ext/robin_map/include"))],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread", *SANITIZERS],
            libraries=["dl"],
            language="c++",
            optional=True,  # without a compiler, the torch references serve
        )
    ],
)
