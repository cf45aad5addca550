"""Distil two frozen teachers into a small student. Run `python -m examples.distillation`.

All three are transformers' ViT, unmodified, and run at the same time. The student learns from
the teachers' scores and hidden states, and sees no label. The teachers are trained here first, so
nothing is downloaded.
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from transformers import ViTConfig, ViTForImageClassification

from branchpar import CapturedStep, ParallelBranches, describe

WIDTH, BATCH, HELD_OUT = 48, 64, 360


def vit(layers):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": layers, "initializer_range": 0.1}
    config = ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes)
    return ViTForImageClassification(config)


def trained_teacher(batches, device):
    teacher = vit(layers=2).to(device)
    optimizer = torch.optim.AdamW(teacher.parameters(), 2e-3)
    for pixels, digits in batches:
        optimizer.zero_grad()
        cross_entropy(teacher(pixels).logits, digits).backward()
        optimizer.step()
    return teacher.eval().requires_grad_(False)


def distillation_loss(outputs):
    student, *teachers = outputs.values()
    targets = torch.stack([teacher.logits.softmax(1) for teacher in teachers]).mean(0)
    hidden = mse_loss(student.hidden_states[-1], teachers[0].hidden_states[-1])
    return cross_entropy(student.logits, targets) + 0.01 * hidden


def distil(models, batches, *, is_parallel):
    """Return the step and its losses."""
    optimizer = torch.optim.AdamW(models["student"].parameters(), 2e-3)
    branches = ParallelBranches(models) if is_parallel else None

    def step(pixels):
        if is_parallel:
            outputs = branches(pixels, output_hidden_states=True)
        else:
            outputs = {name: models[name](pixels, output_hidden_states=True) for name in models}
        loss = distillation_loss(outputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = CapturedStep(step, optimizer) if is_parallel else step
    return run, torch.stack([run(pixels) for pixels, _ in batches]).cpu()


def main(steps=300):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    data, order = load_digits(), torch.randperm(1797)
    pixels = (torch.tensor(data.images, dtype=torch.float32)[order, None] / 8 - 1).to(device)
    digits = torch.tensor(data.target)[order].to(device)

    def batches():
        choices = torch.randint(HELD_OUT, len(pixels), (steps, BATCH))
        return [(pixels[rows], digits[rows]) for rows in choices]

    first = nn.ModuleDict({"student": vit(layers=1).to(device)})
    first.update({name: trained_teacher(batches(), device) for name in ("first", "second")})
    losses, lessons = {}, batches()
    for name in ("loop", "branchpar"):
        models = copy.deepcopy(first)
        step, losses[name] = distil(models, lessons, is_parallel=name != "loop")
    print(describe(step))

    accuracies = {}
    with torch.no_grad():
        for name, model in models.eval().items():
            guesses = model(pixels[:HELD_OUT]).logits.argmax(1)
            accuracies[name] = (guesses == digits[:HELD_OUT]).float().mean().item()
            print(f"{name:8} held-out accuracy {accuracies[name]:.1%}")
    return losses, accuracies, step


if __name__ == "__main__":
    main()
