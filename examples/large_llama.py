"""Train a Llama that is too large for one GPU beside a ViT. Run `python -m examples.large_llama`.

Both are transformers' models, unmodified. They are built on the meta device, placed by "auto" and
pipelined, and learn to match images of digits with captions. To keep that quick, each GPU is
limited to 2 GiB, and the Llama takes more. With one GPU or none it is small, and stays whole.
"""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, normalize
from transformers import LlamaConfig, LlamaModel, ViTConfig, ViTModel

from branchpar import Args, Each, ParallelBranches, describe

LIMIT, BATCH, FEATURES = 2 * 2**30, 64, 32


def towers(width, depth):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    llama = LlamaModel(LlamaConfig(vocab_size=20, num_attention_heads=width // 32, **sizes))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    shape = {"image_size": 8, "patch_size": 4, "num_channels": 1, "initializer_range": 0.1}
    vit = ViTModel(ViTConfig(num_attention_heads=4, **shape, **sizes), add_pooling_layer=False)
    return {"language": llama, "vision": vit}


def matching_loss(outputs, digits):
    """Each image picks among the captions of the whole batch, whatever chunk they were in."""
    states = outputs["vision"].last_hidden_state[:, 0], outputs["language"].last_hidden_state[:, -1]
    images, captions = (normalize((state - state.mean(0))[:, :FEATURES]) for state in states)
    matches = (digits[:, None] == digits).float()
    return cross_entropy(10 * images @ captions.T, matches / matches.sum(1, keepdim=True))


def main(steps=80):
    torch.manual_seed(0)
    gpus, home = torch.cuda.device_count(), "cuda" if torch.cuda.is_available() else "cpu"
    for index in range(gpus if gpus > 1 else 0):
        total = torch.cuda.get_device_properties(index).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, LIMIT / total), index)

    with torch.device("meta"):
        models = towers(1024, 10) if gpus > 1 else towers(64, 2)
    model = ParallelBranches(models, devices="auto", chunks=4)
    model.to_empty(device=home)  # Each weight goes to the device that was planned for it.
    for tower in model.values():
        tower.init_weights()  # Or model.load_state_dict(pretrained).
    print(describe(model))

    rates = {"language": 2e-5, "vision": 2e-3}
    groups = [{"params": tower.parameters(), "lr": rates[name]} for name, tower in model.items()]
    optimizer, losses = torch.optim.AdamW(groups, fused=True), []
    images, labels = (torch.tensor(x, device=home) for x in load_digits(return_X_y=True))
    for _ in range(steps):
        rows = torch.randint(len(labels), (BATCH,), device=home)
        pixels, digits = images[rows].float().view(-1, 1, 8, 8) / 16, labels[rows]
        tokens = torch.cat([torch.randint(10, 20, (BATCH, 3), device=home), digits[:, None]], 1)
        outputs = model(Each({"language": Args(tokens, use_cache=False), "vision": pixels}))
        optimizer.zero_grad()
        (loss := matching_loss(outputs, digits)).backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return model, losses


if __name__ == "__main__":
    main()
