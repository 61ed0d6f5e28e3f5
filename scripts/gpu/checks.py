"""Runs each test in a process of its own, since a fault on a GPU outlasts its test."""

import collections
import dataclasses
import itertools
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from xml.etree import ElementTree

from host import NO_TIME, Host, Outcome

# So that a test that hangs leaves time for the rest.
LONGEST_TEST_SECONDS = 150
# A test that the deadline ends sooner has only lacked time.
SHORTEST_HANG_SECONDS = 30
# Time is short, so xla runs only the tests that reach NVIDIA's libraries or train. The other tests of wgpu
# take long on a software driver.
CHOSEN = {
    "cuda": "",
    "wgpu": "^fused::(operations|each_optimizer)|one_device_matches",
    "xla": "^fused::|one_replica|^operations::(conv|dense|pool|index)|^recording::(a_run|a_step|it_learns)"
    "|^jit::it_trains_as",
}


@dataclasses.dataclass(frozen=True)
class Test:
    backend: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.backend}.{self.path}"


def listed(host: Host) -> list[Test]:
    """The backends take turns, and the kernels' tests come first, so that a short run still covers both."""

    def of(backend: str) -> list[Test]:
        words = [str(host.folder / backend / "tests/all"), "--list", "--format=terse"]
        listing = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False).stdout
        paths = [path for path in re.findall(r"(.*): test", listing) if re.search(CHOSEN[backend], path)]
        # A program that does not start then fails as one test.
        paths = sorted(paths, key=lambda path: "fused::" not in path) or ["starts"]
        return [Test(backend, path) for path in paths]

    turns = itertools.zip_longest(of("xla"), of(host.backend))
    return [test for turn in turns for test in turn if test]


def lacking(host: Host, test: Test) -> str | None:
    if "with_nvrtc::" in test.path:
        if host.gpus:
            return "its mock driver is for hosts without a GPU"
        return None if host.nvrtc and shutil.which("cc") else "needs NVRTC and a C compiler"
    if "with_two_gpus::" in test.path and len(host.gpus) < 2:
        return "needs two NVIDIA GPUs"
    if "with_nccl::" in test.path and not host.nccl:
        return "needs NCCL"
    return host.lacks(test.backend) if test.backend == "xla" or "with_a_gpu::" in test.path else None


def run(host: Host, tests: list[Test], deadline: float, done: dict[Test, Outcome]) -> None:
    """Runs the tests that have not started, and then those that were stopped. It notes each in `done`."""

    def run_one(test: Test) -> tuple[Test, Outcome]:
        if reason := lacking(host, test):
            return test, Outcome("skipped", reason)
        words = [
            host.folder / test.backend / "tests/all",
            "--exact",
            test.path,
            "--include-ignored",
            "--nocapture",
        ]
        end = min(deadline, time.monotonic() + LONGEST_TEST_SECONDS)
        outcome = host.run(test.name, words, test.backend, end)
        was_cut_short = outcome.verdict == "STOPPED" and outcome.seconds < SHORTEST_HANG_SECONDS
        return test, Outcome("skipped", NO_TIME) if was_cut_short else outcome

    tests = [test for test in tests if test not in done or done[test].lacked_time]
    if tests:
        host.say("== tests")
    stopped = {test for test in tests if test in done and done[test].is_bad}
    # Tests mostly compile on the host, so they share the GPU. Those that fill its memory run alone.
    sharing = max(2, len(os.sched_getaffinity(0)) * 3 // 4)
    for was_stopped, runs_alone in itertools.product([False, True], repeat=2):
        due = [it for it in tests if (it in stopped, "::memory::" in it.path) == (was_stopped, runs_alone)]
        with ThreadPoolExecutor(1 if runs_alone else sharing) as pool:
            for test, outcome in (
                job.result() for job in as_completed(pool.submit(run_one, it) for it in due)
            ):
                if was_stopped and outcome.verdict == "skipped":
                    continue
                host.say(f"{outcome.verdict:8} {test.name} ({outcome.detail})")
                done[test] = outcome
                junit(done).write(host.results / "junit.xml", encoding="utf-8", xml_declaration=True)


def summary(done: dict[Test, Outcome]) -> str:
    counts = collections.Counter(outcome.verdict for outcome in done.values())
    return ", ".join(f"{counts[it]} {it.lower()}" for it in ["passed", "FAILED", "STOPPED", "skipped"])


def junit(done: dict[Test, Outcome]) -> "ElementTree.ElementTree[ElementTree.Element]":
    suite = ElementTree.Element("testsuite", name="gpu", tests=str(len(done)))
    for test, outcome in done.items():
        case = ElementTree.SubElement(
            suite, "testcase", classname=test.backend, name=test.path, time=f"{outcome.seconds:.1f}"
        )
        if outcome.verdict != "passed":
            ElementTree.SubElement(case, "failure" if outcome.is_bad else "skipped", message=outcome.detail)
    return ElementTree.ElementTree(suite)
