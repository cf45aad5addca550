"""torchvision's GoogLeNet, unmodified, with the branches of its inception blocks side by side.

Run `python -m examples.googlenet`. It needs torchvision, and the gain needs a GPU.
"""

import time

import torch
from torchvision.models import googlenet

from branchpar import describe, parallelize


@torch.no_grad()
def timed(model, images, calls):
    """Return the last output, and the time of the quickest call."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        output = model(images).cpu()
        times.append(time.perf_counter() - start)
    return output, min(times)


def main(calls=30):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = googlenet(aux_logits=False, init_weights=False).to(device).eval()
    images = torch.randn(1, 3, 224, 224, device=device)

    fast = parallelize(model, static=True)  # The one line.

    outputs = {}
    for name, network in {"before": model, "after": fast}.items():
        outputs[name], seconds = timed(network, images, calls)
        print(f"{name}: {seconds * 1e3:.2f} ms")
    print(f"\n{(report := describe(fast))}")
    return outputs, report


if __name__ == "__main__":
    main()
