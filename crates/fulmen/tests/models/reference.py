"""What transformers, timm and PEFT make of the same models.

Usage: reference.py record FAMILY|HUB_NAME ROOT   writes ROOT/CASE/case.json for each case
       reference.py score ROOT                    writes ROOT/CASE/scores.json for the exports there
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as T
from safetensors.torch import save_file

LOADERS = {
    "causal": T.AutoModelForCausalLM,
    "text": T.AutoModelForSequenceClassification,
    "image": T.AutoModelForImageClassification,
}
DROPOUTS = {
    "gpt2": ["attn_pdrop", "embd_pdrop", "resid_pdrop"],
    "bert": ["attention_probs_dropout_prob", "hidden_dropout_prob"],
    "distilbert": ["attention_dropout", "dropout", "seq_classif_dropout"],
}
TOKENS = {"vocab_size": 53, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 16}
ROPE = {"rope_type": "default", "rope_theta": 500.0}


def sized(kind, width, layers, heads, **more):
    return kind(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, **TOKENS, **more)


def llama(kind, width, layers, heads, groups, **more):
    return sized(kind, width, layers, heads, num_key_value_heads=groups, intermediate_size=37, **more)


def resnet(kind, depths, widths, **more):
    return T.ResNetConfig(layer_type=kind, depths=depths, hidden_sizes=widths, num_labels=3, **more)


def tiny(family):
    """Each configuration, with the type and the shard size that it is saved in."""
    plain, half, sharded = (torch.float32, "1GB"), (torch.float16, "1GB"), (torch.bfloat16, "4KB")
    return {
        "causal": lambda: [
            (sized(T.GPT2Config, 16, 2, 2), plain),
            (sized(T.GPT2Config, 21, 1, 3, n_inner=21, activation_function="gelu"), sharded),
            (sized(T.GPT2Config, 8, 3, 1, tie_word_embeddings=False, activation_function="relu"), half),
            (llama(T.LlamaConfig, 24, 2, 6, 2, tie_word_embeddings=True, rope_parameters=ROPE), sharded),
            (llama(T.LlamaConfig, 16, 1, 2, 2, attention_bias=True, mlp_bias=True, pad_token_id=3), plain),
            (llama(T.MistralConfig, 12, 2, 3, 1, head_dim=10, sliding_window=None), half),
            (llama(T.Qwen2Config, 16, 2, 4, 2, tie_word_embeddings=True), plain),
        ],
        "text": lambda: [
            (sized(T.BertConfig, 16, 2, 2, intermediate_size=23, num_labels=3), plain),
            (sized(T.BertConfig, 15, 1, 5, intermediate_size=15, hidden_act="relu"), sharded),
            (sized(T.DistilBertConfig, 16, 2, 4, hidden_dim=23, num_labels=4), plain),
            (sized(T.DistilBertConfig, 9, 3, 1, hidden_dim=9, activation="relu"), half),
        ],
        "image": lambda: [
            (resnet("basic", [2, 1], [6, 10], embedding_size=6), plain),
            (resnet("basic", [1], [7], embedding_size=5, downsample_in_first_stage=True), half),
            (resnet("bottleneck", [1, 2, 1, 1], [8, 12, 16, 20], embedding_size=4), sharded),
        ],
    }[family]()


def logits_of(model, case):
    inputs = torch.tensor(case["inputs"]).view(case["shape"])
    if case["family"] == "image":
        return model(pixel_values=inputs).logits
    mask = ~torch.tensor(case["padding"]).view(case["shape"]) if case["family"] == "text" else None
    return model(input_ids=inputs.long(), attention_mask=mask).logits


def loss_of(model, case):
    return F.cross_entropy(logits_of(model, case).flatten(0, -2), torch.tensor(case["targets"]))


def score(model, case):
    with torch.no_grad():
        return loss_of(model.eval(), case).item()


def train(model, case):
    """The losses before each of five updates, and that of evaluation after them."""
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = (torch.optim.SGD if case["family"] == "image" else torch.optim.AdamW)(trained, case["lr"])
    losses = []
    for _ in range(5):
        loss = loss_of(model, case)
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [*losses, score(model, case)]


def load(name, case):
    model, notes = LOADERS[case["family"]].from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **case["settings"]
    )
    return model, [*notes["missing_keys"], *notes["unexpected_keys"]]


def record(name, family, folder, lr, side):
    config = T.AutoConfig.from_pretrained(name)
    settings = dict.fromkeys(DROPOUTS.get(config.model_type, []), 0.0)
    case = {"model": str(name), "family": family, "lr": lr, "settings": settings, "padding": []}
    model, _ = load(name, case)
    if family == "image":
        inputs, targets = torch.randn(4, 3, side, side + 3), torch.arange(4) % config.num_labels
    else:
        inputs = torch.randint(config.vocab_size, (4, 11))
        inputs[0, 2] = getattr(config, "pad_token_id", None) or 0
        case["padding"] = (torch.arange(11) >= torch.tensor([[11], [4], [1], [9]])).flatten().tolist()
        targets = torch.arange(4) % config.num_labels
    if family == "causal":
        targets = inputs.roll(-1, 1).flatten().masked_fill(torch.tensor(case["padding"]), -100)
    case |= {"inputs": inputs.flatten().tolist(), "shape": list(inputs.shape), "targets": targets.tolist()}
    folder.mkdir(exist_ok=True)
    # A head that the files lack is random, so both sides take this one.
    head = {key: value for key, value in model.state_dict().items() if "classifier" in key}
    if family == "text":
        save_file(head, folder / "head.safetensors")
    with torch.no_grad():
        case["logits"] = logits_of(model.eval(), case).flatten().tolist()
    (folder / "case.json").write_text(json.dumps(case | {"losses": train(model, case)}))


def record_all(which, root):
    if which not in LOADERS:
        family = "image" if "resnet" in which else "text" if "bert-" in which else "causal"
        return record(which, family, root / "real", 1e-3 if family == "image" else 2e-5, 96)
    for index, (config, (dtype, shard)) in enumerate(tiny(which)):
        model, folder = LOADERS[which].from_config(config), root / f"{config.model_type}-{index}"
        # Norm layers start as ones and biases as zeros, which would hide a swap.
        for weight in model.state_dict().values():
            if weight.is_floating_point():
                weight += torch.rand_like(weight) * 0.3 - 0.15
        model.to(dtype).save_pretrained(folder / "base", max_shard_size=shard)
        record(folder / "base", which, folder, 2e-3, 61)


def score_all(root):
    for folder in sorted(root.iterdir()):
        case, scores = json.loads((folder / "case.json").read_text()), {}
        for export in sorted(folder.glob("export-*")):
            if (export / "adapter_config.json").exists():
                from peft import PeftModel

                model = PeftModel.from_pretrained(load(case["model"], case)[0], export, is_trainable=True)
            else:
                model, mismatches = load(export, case)
                assert not mismatches, (export, mismatches)
            if export.name == "export-half":
                full = load(folder / "export-full", case)[0].half().float().state_dict()
                assert all(torch.equal(weight, full[key]) for key, weight in model.state_dict().items())
            scores[export.name] = train(model, case) if "untrained" in export.name else [score(model, case)]
        (folder / "scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    T.logging.disable_progress_bar()
    {"record": record_all, "score": score_all}[sys.argv[1]](*sys.argv[2:-1], Path(sys.argv[-1]))
