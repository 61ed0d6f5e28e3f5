"""Trains the `fairscale` model in PyTorch for one epoch and prints its held-out loss as JSON.

The text is read as the `transformer` example reads it, except that each text's short last window is left out.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning_peer import LanguageModel, windows

CONTEXT, BATCH = 35, 20


def words(path: Path) -> list[str]:
    lines = (line.split() for line in path.read_text(encoding="utf-8").lower().splitlines())
    return [word for line in lines if line for word in [*line, "<eos>"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--val-data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    text = words(args.data)
    ids = {word: index for index, word in enumerate(dict.fromkeys(["<unk>", *text]))}
    train, held_out = (
        windows([ids.get(w, 0) for w in part], CONTEXT) for part in (text, words(args.val_data))
    )

    model = LanguageModel(len(ids), 50, 2, 50, 1, CONTEXT, modern=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.randperm(len(train)).split(BATCH):
        optimizer.zero_grad()
        F.cross_entropy(model(train.x[rows]).flatten(0, 1), train.y[rows].flatten()).backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()

    model.eval()
    with torch.no_grad():
        total = sum(
            F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum").item()
            for x, y in zip(held_out.x.split(BATCH), held_out.y.split(BATCH), strict=True)
        )
    print(json.dumps({"vocabulary": len(ids), "val_loss": total / held_out.y.numel()}))


if __name__ == "__main__":
    main()
