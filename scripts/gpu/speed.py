"""Times each model's training step on each of Fulmen's accelerators and in Lightning, one at a time."""

import dataclasses
import importlib.util
import json
import re
import sys
import time
from typing import Any

from host import Host, Outcome

# Dense bf16, in TFLOP/s, by NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
LISTED_KERNELS = 8
PEER_PACKAGES = ["lightning", "torch", "transformers"]


@dataclasses.dataclass
class Timing:
    model: str
    runner: str

    @property
    def name(self) -> str:
        return f"speed.{self.model}.{self.runner}"


def listed(host: Host) -> list[Timing]:
    """The main comparison comes first, in case the time runs out."""
    rounds = [["xla", "lightning"], [host.backend], ["lightning-compiled"]]
    return [Timing(model, it) for runners in rounds for model in ["gpt-large", "llama"] for it in runners]


def measure(host: Host, timing: Timing, deadline: float) -> Outcome:
    if reason := host.lacks(timing.runner):
        return Outcome("skipped", reason)
    words: list[object]
    if timing.runner.startswith("lightning"):
        if missing := [name for name in PEER_PACKAGES if not importlib.util.find_spec(name)]:
            return Outcome("skipped", f"needs {' and '.join(missing)}")
        words = [sys.executable, host.folder / "step_peer.py", *["--compile"] * ("compiled" in timing.runner)]
        accelerator = "cpu" if host.is_rehearsal else "cuda"
    else:
        words, accelerator = [host.folder / timing.runner / "step", "--devices=1"], timing.runner
    # The software driver has no bf16.
    precision = "16-mixed" if accelerator == "wgpu" else "bf16-mixed"
    words += [f"--model={timing.model}", f"--accelerator={accelerator}", f"--precision={precision}"]
    words += (
        ["--tiny", "--layers=1", "--warmup=2", "--steps=2"]
        if host.is_rehearsal
        else ["--warmup=10", "--steps=50"]
    )
    return host.run(timing.name, [*words, "--profile=2"], timing.runner, deadline)


def report(host: Host, figures: dict[str, Any]) -> None:
    peak = next((peak for card, peak in PEAKS.items() if host.gpus and card in host.gpus[0]), None)
    parts = [f"{figures['tokens_per_second']:,.0f} tokens/s", f"{figures['tflops']:.3g} TFLOP/s"]
    parts += [f"{figures['tflops'] / peak:.0%} of the peak"] if peak else []
    parts += [f"{figures['peak_mib']:,.0f} MiB"] if "peak_mib" in figures else []
    host.say("    " + ", ".join([*parts, f"loss {figures['last_loss']}"]))
    for kernel in figures.get("kernels", [])[:LISTED_KERNELS]:
        host.say(f"    {kernel['ms']:8.3f} ms {kernel['launches']:6.0f} x {kernel['name'][:100]}")
    if "profile_skipped" in figures:
        host.say(f"    no profile: {figures['profile_skipped']}")


def run(host: Host, timings: list[Timing], deadline: float) -> bool:
    host.say("== speed")
    results: dict[str, dict[str, Any]] = {}
    is_good = True
    for index, timing in enumerate(timings):
        # Three times its even share leaves time for a compilation, and for the rest if it hangs.
        now = time.monotonic()
        outcome = measure(host, timing, now + (deadline - now) * min(1, 3 / (len(timings) - index)))
        host.say(f"{outcome.verdict:8} {timing.name} ({outcome.detail})")
        is_good &= not outcome.is_bad
        # A program prints its times before it starts its profile, so they outlast a failure there.
        if lines := re.findall(r'^\{.*"tokens_per_second".*\}$', outcome.output, re.MULTILINE):
            results[timing.name] = json.loads(lines[-1])
            (host.results / "speed.json").write_text(json.dumps(results, indent=1))
            report(host, results[timing.name])
    for timing in timings:
        own, eager = results.get(timing.name), results.get(Timing(timing.model, "lightning").name)
        if own and eager and own is not eager:
            ratio = own["tokens_per_second"] / eager["tokens_per_second"]
            host.say(f"{timing.model} on {timing.runner}: {ratio:.2f} times eager Lightning")
    return is_good
