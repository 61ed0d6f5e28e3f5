#!/usr/bin/env python3
"""Lightning's side of the `step` benchmark, with the same flags and the same JSON.

It has fused AdamW, flash attention, batches in pinned memory, and no logger, progress bar or checkpoint.
"""

import argparse
import json
import logging
import time
import warnings
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning_peer import LanguageModel, Rows
from torch import nn

# layers, width, vocabulary and context
SIZES = {"gpt-large": (12, 768, 256, 512), "llama": (30, 576, 49152, 512)}
TINY = (64, 256, 16)
BATCH = 16
LISTED_KERNELS = 25


class Loss(nn.Module):
    """The loss is part of the module, so that compiling covers it."""

    def __init__(self, model: str, layers: int, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        looked_up = 0
        if model == "llama":
            from transformers import LlamaConfig, LlamaForCausalLM

            config = LlamaConfig(
                vocab_size=vocabulary,
                hidden_size=width,
                intermediate_size=width // 3 * 8,
                num_hidden_layers=layers,
                num_attention_heads=width // 64,
                num_key_value_heads=-(-width // 192),
                tie_word_embeddings=True,
                max_position_embeddings=context,
                use_cache=False,
            )
            self.net = LlamaForCausalLM(config)
        else:
            self.net = LanguageModel(vocabulary, width, width // 64, 4 * width, layers, context, modern=True)
            looked_up = (vocabulary + context) * width
        multiplied = sum(weight.numel() for weight in self.parameters()) - looked_up
        self.flops_per_token = 6 * multiplied + 6 * layers * width * context

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = self.net(x)
        return F.cross_entropy(getattr(out, "logits", out).flatten(0, 1), y.flatten())


class Timed(L.LightningModule):
    def __init__(self, loss: Loss, tokens: int, args: argparse.Namespace) -> None:
        super().__init__()
        self.loss = torch.compile(loss) if args.compile else loss
        self.flops_per_token, self.tokens, self.args = loss.flops_per_token, tokens, args
        self.start = 0.0
        self.report: dict[str, Any] = {"torch": torch.__version__, "lightning": L.__version__}
        self.profile = torch.profiler.profile()

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return self.loss(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    def on_train_batch_end(self, outputs: dict[str, torch.Tensor], *_: object) -> None:
        step, is_on_gpu = self.global_step - self.args.warmup, self.device.type == "cuda"
        if step not in (0, self.args.steps, self.args.steps + self.args.profile):
            return
        if is_on_gpu:
            torch.cuda.synchronize()
        if step == 0:
            self.start = time.perf_counter()
            return
        if step == self.args.steps:
            seconds = (time.perf_counter() - self.start) / step
            self.report |= {
                "ms_per_step": seconds * 1e3,
                "tokens_per_second": round(self.tokens / seconds),
                "tflops": self.flops_per_token * self.tokens / seconds / 1e12,
                "last_loss": outputs["loss"].item(),
            }
            if is_on_gpu:
                self.report["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
        else:
            self.note_kernels(is_on_gpu)
        print(json.dumps(self.report), flush=True)
        if step == self.args.steps and self.args.profile:
            self.profile.start()

    def note_kernels(self, is_on_gpu: bool) -> None:
        self.profile.stop()
        steps = self.args.profile
        kernels = [
            {
                "name": event.key,
                "launches": event.count / steps,
                "ms": (event.self_device_time_total if is_on_gpu else event.self_cpu_time_total)
                / 1e3
                / steps,
            }
            for event in self.profile.key_averages()
            if event.device_type.name == self.device.type.upper()
        ]
        self.report["launches_per_step"] = sum(kernel["launches"] for kernel in kernels)
        self.report["kernels"] = sorted(kernels, key=lambda kernel: -kernel["ms"])[:LISTED_KERNELS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SIZES, default="gpt-large")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--warmup", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--profile", type=int, default=0)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    if min(args.warmup, args.steps) < 1:
        parser.error("--warmup and --steps must each be 1 or more")
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    layers = args.layers or SIZES[args.model][0]
    width, vocabulary, context = TINY if args.tiny else SIZES[args.model][1:]
    steps = args.warmup + args.steps + args.profile
    text = torch.randint(vocabulary, (steps * BATCH, context + 1))
    loader = torch.utils.data.DataLoader(
        Rows(text[:, :-1], text[:, 1:]), BATCH, collate_fn=tuple, pin_memory=args.accelerator == "cuda"
    )
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=1,
        precision=args.precision,
        max_steps=steps,
        barebones=True,
        # Otherwise it looks for a cluster, and starts MPI wherever mpi4py is installed.
        plugins=[LightningEnvironment()],
    )
    trainer.fit(Timed(Loss(args.model, layers, width, vocabulary, context), BATCH * context, args), loader)


if __name__ == "__main__":
    main()
