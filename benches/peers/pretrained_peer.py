#!/usr/bin/env python3
"""Times PyTorch Lightning as it fine-tunes a pretrained model, and prints one JSON line.

    pretrained_peer.py WORKLOAD --data PATH [--precision 32-true|bf16-mixed] [--compile] [--ranks N]
                       [--steps N] [--batch-size N] [--size N] [--in-order]

The peer gets every fair advantage: data already in tensors, fused attention and AdamW,
channels-last images, no progress bar and no checkpoints.
"""

# ruff: noqa: E402  (the clock starts before the imports, which are part of the time to the first step)
import time

STARTED = time.perf_counter()

import argparse
import gzip
import json
import logging
import os
import pathlib
import resource
import statistics
import tempfile
import warnings

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

# workload: (model, global batch, tokens or pixels a side, timed steps)
WORKLOADS = {
    "gpt2": ("distilbert/distilgpt2", 4, 128, 5),
    "llama": ("HuggingFaceTB/SmolLM2-135M", 4, 128, 5),
    "lora": ("HuggingFaceTB/SmolLM2-135M", 4, 128, 5),
    "bert": ("distilbert/distilbert-base-uncased", 8, 64, 8),
    "resnet": ("timm/resnet18.a1_in1k", 32, 112, 8),
}
WARMUP = 2


class Block(nn.Module):
    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        stride = 1 if source == target else 2
        self.conv1, self.bn1 = nn.Conv2d(source, target, 3, stride, 1, bias=False), nn.BatchNorm2d(target)
        self.conv2, self.bn2 = nn.Conv2d(target, target, 3, 1, 1, bias=False), nn.BatchNorm2d(target)
        shortcut = (
            [nn.Conv2d(source, target, 1, 2, bias=False), nn.BatchNorm2d(target)] if stride == 2 else []
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(a, b), Block(b, b)) for a, b in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def images(name: str, side: int, folder: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    def read(file: str, header: int) -> torch.Tensor:
        raw = gzip.decompress(pathlib.Path(folder, file).read_bytes())
        return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

    net = ResNet18()
    net.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    net.fc = nn.Linear(512, 10)
    x = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[:512] / 255
    x = F.interpolate(x, size=side).repeat(1, 3, 1, 1)
    return net.to(memory_format=torch.channels_last), x, read("t10k-labels-idx1-ubyte.gz", 8)[:512].long()


def text(workload: str, name: str, context: int, file: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(
        tokenizer(pathlib.Path(file).read_text()[:200_000], add_special_tokens=False).input_ids
    )
    used = (len(ids) - 1) // context * context
    x, y = ids[:used].view(-1, context), ids[1 : used + 1].view(-1, context)
    if workload == "bert":
        # The label says which half of the text a window comes from.
        net = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        return net, x, (torch.arange(len(x)) * 2 >= len(x)).long()
    net = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    net.config.use_cache = False
    if workload == "lora":
        import peft

        net = peft.get_peft_model(
            net, peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
        )
    return net, x, y


class Timed(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net.train()
        self.losses: list[float] = []
        self.marks: list[float] = []

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        logits = (
            self.net(x.contiguous(memory_format=torch.channels_last)) if x.dim() == 4 else self.net(x).logits
        )
        return F.cross_entropy(logits.flatten(0, -2), y.flatten())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        self.losses.append(round(loss.item(), 4))
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        self.marks.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 5e-5, fused=True)


def matrix_gflop(task: Timed, x: torch.Tensor, y: torch.Tensor) -> float:
    """The work of one item's products and convolutions. The counter does not know fused attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        task.loss(x[:1], y[:1]).backward()
    return float(counter.get_total_flops()) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--data", required=True, help="the Fashion-MNIST folder (resnet), or a text file")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument(
        "--ranks", type=int, default=1, help="DDP processes sharing the global batch and the cores"
    )
    parser.add_argument("--steps", type=int, help="timed steps")
    parser.add_argument("--in-order", action="store_true", help="no shuffling, for comparing the losses")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--batch-size", type=int, help="in place of the workload's global batch")
    parser.add_argument("--size", type=int, help="in place of the workload's tokens or pixels a side")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    name, batch, size, steps = WORKLOADS[args.workload]
    batch, size, steps = args.batch_size or batch, args.size or size, args.steps or steps
    net, x, y = (
        images(name, size, args.data)
        if args.workload == "resnet"
        else text(args.workload, name, size, args.data)
    )
    task = Timed(torch.compile(net) if args.compile else net)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(x, y), batch // args.ranks, shuffle=not args.in_order
    )
    with tempfile.TemporaryDirectory() as logs:
        trainer = L.Trainer(
            accelerator="cpu",
            devices=args.ranks,
            strategy="ddp" if args.ranks > 1 else "auto",
            precision=args.precision,
            max_steps=WARMUP + steps,
            logger=L.pytorch.loggers.CSVLogger(logs),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(task, loader)
    if trainer.is_global_zero:
        print(
            json.dumps(
                {
                    "workload": args.workload,
                    "precision": args.precision,
                    "compile": args.compile,
                    "ranks": args.ranks,
                    "ms_per_step": round(statistics.median(np.diff(task.marks[WARMUP - 1 :])) * 1e3, 1),
                    "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
                    "first_step_s": round(task.marks[0] - STARTED, 2),
                    "last_loss": task.losses[-1],
                    "losses": task.losses,
                    # After the peak memory is read.
                    "gflop_per_step": round(batch * matrix_gflop(Timed(net), x, y), 1),
                    "torch": torch.__version__,
                    "lightning": L.__version__,
                }
            )
        )


if __name__ == "__main__":
    main()
