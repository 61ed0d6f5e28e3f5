#!/usr/bin/env python3
"""Tests Fulmen on this host's GPU, and times it against Lightning.

It belongs in the folder that `cargo xtask gpu` fills, and writes to results/ there as each part ends.
"""

import argparse
import os
import pathlib
import re
import shutil
import sys
import tempfile
import time

import checks
import speed
from host import Host, Outcome

# The tests' share of the time before the timings start.
TESTS_SHARE = 0.3


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as cause:
        raise argparse.ArgumentTypeError(f"`{text}` is no regular expression: {cause}") from cause


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", type=pattern, default="", help="only the parts that match, such as speed.llama"
    )
    parser.add_argument("--seconds", type=int, default=525, help="when to stop (default: %(default)s)")
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error(f"--seconds {args.seconds} leaves no time; give 1 or more")
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        host = Host(pathlib.Path(__file__).resolve().parent, pathlib.Path(scratch))
        tests = [test for test in checks.listed(host) if args.pattern.search(test.name)]
        timings = [timing for timing in speed.listed(host) if args.pattern.search(timing.name)]
        if not tests and not timings:
            parser.error(f"no part matches `{args.pattern.pattern}`; try `cuda`, `xla` or `speed`")
        shutil.rmtree(host.results, ignore_errors=True)
        os.mkdir(host.results)
        host.describe()
        done: dict[checks.Test, Outcome] = {}
        checks.run(host, tests, start + args.seconds * (TESTS_SHARE if timings else 1), done)
        timed = speed.run(host, timings, start + args.seconds)
        if timings:
            checks.run(host, tests, start + args.seconds, done)
        host.say(f"Tests: {checks.summary(done)}")
        host.say(f"It took {time.monotonic() - start:.0f} s. The results are in {host.results}")
    passed = not any(outcome.is_bad for outcome in done.values())
    return 0 if passed and timed and not host.hides_a_gpu else 1


if __name__ == "__main__":
    sys.exit(main())
