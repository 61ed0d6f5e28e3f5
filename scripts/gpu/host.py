"""What the host has, and how a program runs on it."""

import contextlib
import ctypes
import dataclasses
import os
import pathlib
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

HEADERS = ["cuda_runtime.h", "cuda_bf16.h", "crt/mma.h"]
NO_TIME = "no time was left"


@dataclasses.dataclass
class Outcome:
    """The verdict is `passed`, `FAILED`, `skipped`, or `STOPPED` at the deadline."""

    verdict: str
    detail: str
    seconds: float = 0.0
    output: str = ""

    @property
    def is_bad(self) -> bool:
        return self.verdict.isupper()

    @property
    def lacked_time(self) -> bool:
        return self.verdict == "STOPPED" or self.detail == NO_TIME


def in_packages(pattern: str) -> list[pathlib.Path]:
    return [path for folder in sys.path[1:] for path in sorted(pathlib.Path(folder).glob(pattern))]


def find_library(name: str) -> str | None:
    """The loader's own name for it, or its path in a wheel."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(name)
        return name
    return next(map(str, in_packages(f"nvidia/*/lib/{name}")), None)


def visible_gpus() -> list[str]:
    count, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        name.value.decode() for index in range(count.value) if not driver.cuDeviceGetName(name, 256, index)
    ]


class Host:
    def __init__(self, folder: pathlib.Path, scratch: pathlib.Path) -> None:
        self.folder, self.results, self.scratch = folder, folder / "results", scratch
        # A rehearsal has wgpu in place of CUDA, and the CPU plugin in place of the GPU's.
        self.is_rehearsal = (folder / "wgpu").is_dir()
        self.backend = "wgpu" if self.is_rehearsal else "cuda"
        self.gpus = [] if self.is_rehearsal else visible_gpus()
        self.cards = subprocess.getoutput(
            "nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null || true"
        )
        self.hides_a_gpu = "," in self.cards and not (
            self.gpus or self.is_rehearsal or "CUDA_VISIBLE_DEVICES" in os.environ
        )
        self.environment = {**os.environ, "FULMEN_CONFORMANCE_DIR": str(folder)}
        self.toolkit: dict[str, str] = {}
        self.nvrtc = self.find_toolkit()
        self.nccl = os.environ.get("FULMEN_NCCL") or find_library("libnccl.so.2")
        wheels = in_packages("jax_plugins/xla_cuda*/xla_cuda_plugin.so")
        self.plugin = os.environ.get("FULMEN_PJRT_PLUGIN") or next(map(str, wheels), None)

    def find_toolkit(self) -> str | None:
        """Returns where NVRTC is. Without a toolkit, it links the wheels' files into the shape of one."""
        toolkit = pathlib.Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"))
        found = sorted(toolkit.glob("lib*/libnvrtc.so.*"))
        if not all((toolkit / "include" / header).is_file() for header in HEADERS):
            toolkit, found = self.scratch, []
            (toolkit / "include").mkdir()
            for path in in_packages("nvidia/*/include/*"):
                with contextlib.suppress(FileExistsError):
                    (toolkit / "include" / path.name).symlink_to(path)
        found += in_packages("nvidia/*/lib/libnvrtc.so.*")
        if not found:
            return None
        (self.scratch / "libnvrtc.so").symlink_to(found[0])
        folders = [
            str(self.scratch),
            str(found[0].parent),
            *filter(None, [os.environ.get("LD_LIBRARY_PATH")]),
        ]
        self.toolkit = {"CUDA_PATH": str(toolkit), "LD_LIBRARY_PATH": os.pathsep.join(folders)}
        return str(found[0])

    def lacks(self, backend: str) -> str | None:
        if not self.gpus and not self.is_rehearsal:
            return "needs an NVIDIA GPU"
        if backend == "xla" and not self.plugin:
            return 'needs `pip install "jax[cuda13]"`'
        return None

    def say(self, line: str) -> None:
        print(line, flush=True)
        with open(self.results / "report.txt", "a") as report:
            report.write(line + "\n")

    def describe(self) -> None:
        self.say(f"== host\n{platform.platform()}, {os.cpu_count()} cores\n{self.cards or 'no NVIDIA GPU'}")
        parts = {"NVRTC": self.nvrtc, "NCCL": self.nccl, "cuDNN": find_library("libcudnn.so.9")}
        for name, path in {**parts, "XLA's plugin": self.plugin}.items():
            self.say(f"{name}: {path or 'not found'}")
        if self.hides_a_gpu:
            self.say("error: nvidia-smi lists a GPU that CUDA does not; put libcuda.so.1 on LD_LIBRARY_PATH")

    def run(self, name: str, words: Sequence[object], backend: str, deadline: float) -> Outcome:
        """Runs one part, with its output in a log of its own, and ends all its processes at the deadline."""
        start, log = time.monotonic(), self.results / f"{name.replace('::', '.')}.log"
        if start >= deadline:
            return Outcome("skipped", NO_TIME)
        # PyTorch and XLA keep to the libraries of their own wheels.
        environment = self.environment | (self.toolkit if backend == "cuda" else {})
        with open(log, "w") as output:
            child = subprocess.Popen(
                list(map(str, words)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.scratch,
                env=environment,
                start_new_session=True,
            )
        try:
            verdict = "FAILED" if child.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        seconds = time.monotonic() - start
        detail = f"{seconds:.0f} s" + ("" if verdict == "passed" else f"; see {log.name}")
        return Outcome(verdict, detail, seconds, log.read_text(errors="replace"))
