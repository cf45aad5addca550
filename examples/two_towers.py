"""Match handwritten digits with captions, as CLIP does. Run `python -m examples.two_towers`.

The towers are transformers' ViT and BERT, unmodified. They start from random weights, so nothing is
downloaded. Those of `from_pretrained` go in the same way. With two GPUs, each tower gets one.
"""

import copy
import inspect
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from transformers import BertConfig, BertModel, ViTConfig, ViTModel

from branchpar import Args, CapturedStep, Each, ParallelBranches, describe

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CAPTIONS = [
    "a {}",
    "the digit {}",
    "a handwritten {}",
    "a small picture of a {}",
    "someone wrote the number {} by hand",
    "{} in a blurry scan",
]
PROMPT = "a scan of the number {}"  # No training caption has this form.
WORDS = ["[PAD]", "[CLS]", *DIGITS, *sorted({*" ".join(CAPTIONS).split()} - {"{}"})]
LENGTH, BATCH, WIDTH = 8, 64, 64


def tokenise(texts):
    rows = [[WORDS.index(word) for word in ("[CLS]", *text.split())] for text in texts]
    ids = torch.tensor([row + [0] * (LENGTH - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def make_towers():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.1}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    image = ViTConfig(image_size=8, patch_size=4, num_channels=1, **sizes)
    text = BertConfig(vocab_size=len(WORDS), max_position_embeddings=LENGTH, **sizes)
    return {"image": ViTModel(image), "text": BertModel(text)}


def similarity(image, text):
    return 10 * normalize(image) @ normalize(text).T


class Before(nn.Module):
    def __init__(self, towers, devices):
        super().__init__()
        self.towers = nn.ModuleDict({name: towers[name].to(devices[name]) for name in towers})
        self.away = devices["text"]

    def forward(self, pixels, tokens):
        image = self.towers["image"](pixels).pooler_output
        text = self.towers["text"](**{name: t.to(self.away) for name, t in tokens.items()})
        return similarity(image, text.pooler_output.to(pixels.device))


class After(nn.Module):
    def __init__(self, towers, devices):
        super().__init__()
        self.towers = ParallelBranches(towers, devices)

    def forward(self, pixels, tokens):
        outputs = self.towers(Each({"image": pixels, "text": Args(**tokens)}))
        return similarity(outputs["image"].pooler_output, outputs["text"].pooler_output)


def make_step(model, optimizer, device):
    def step(pixels, tokens, digits):
        pixels, digits = pixels.to(device), digits.to(device)
        scores = model(pixels, {name: value.to(device) for name, value in tokens.items()})
        matches = (digits[:, None] == digits).float()  # Any caption of the same digit is right.
        matches /= matches.sum(1, keepdim=True)
        loss = (cross_entropy(scores, matches) + cross_entropy(scores.T, matches)) / 2
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def make_batches(pixels, digits, count):
    for _ in range(count):
        rows, forms = torch.randperm(len(digits))[:BATCH], torch.randint(len(CAPTIONS), (BATCH,))
        pairs = zip(forms.tolist(), digits[rows].tolist(), strict=True)
        tokens = tokenise([CAPTIONS[form].format(DIGITS[digit]) for form, digit in pairs])
        yield pixels[rows], tokens, digits[rows]


def train(model, batches, device):
    """Return the step, its losses, and its seconds a call over the second half."""
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(batches))
    step = make_step(model, optimizer, device)
    if isinstance(model, After):
        step = CapturedStep(step, optimizer)
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(*batch).item())
        scheduler.step()
        times.append(time.perf_counter() - start)
    return step, torch.tensor(losses), torch.tensor(times[len(times) // 2 :]).mean().item()


@torch.no_grad()
def zero_shot_accuracy(model, pixels, digits, device):
    """Give each image the digit whose prompt it is closest to."""
    prompts = tokenise([PROMPT.format(name) for name in DIGITS])
    scores = model.eval()(pixels.to(device), {k: v.to(device) for k, v in prompts.items()})
    return (scores.argmax(1).cpu() == digits).float().mean().item()


def main(steps=500):
    places = [f"cuda:{index}" for index in range(torch.cuda.device_count())[:2]] or ["cpu"]
    device, devices = places[0], {"image": places[0], "text": places[-1]}
    torch.manual_seed(0)
    data, order = load_digits(), torch.randperm(1797)
    pixels = torch.tensor(data.images, dtype=torch.float32)[order, None] / 8 - 1
    digits = torch.tensor(data.target)[order]
    towers, batches = make_towers(), list(make_batches(pixels[360:], digits[360:], steps))

    print(f"{inspect.getsource(Before)}\n{inspect.getsource(After)}")
    print("step = CapturedStep(step, optimizer)\n")
    results = {}
    for kind in (Before, After):
        model = kind(copy.deepcopy(towers), devices)
        step, losses, seconds = train(model, batches, device)
        if kind is After:
            print(f"{describe(step)}\n")
        accuracy = zero_shot_accuracy(model, pixels[:360], digits[:360], device)
        results[kind.__name__] = losses, accuracy, seconds
    for name, (losses, accuracy, seconds) in results.items():
        print(
            f"{name:6} loss {losses[0]:.3f} to {losses[-1]:.3f}, held-out zero-shot accuracy "
            f"{accuracy:.1%}, {seconds * 1e3:.1f} ms a step"
        )
    print(f"That is {results['Before'][2] / results['After'][2]:.1f} times the loop's speed.")
    return results, step


if __name__ == "__main__":
    main()
