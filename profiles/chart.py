"""Draw the headline results from the files in results/. Run `python -m profiles.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
# For each panel: its file, the baseline, ours, the expert's ways, and a label for each workload.
PANELS = {
    "Branches on two virtual GPUs": (
        ("several-gpus", "one device", "CapturedStep", ["one graph by hand"]),
        {"two-stacks": "Two stacks", "heavy": "Heavy stacks", "towers": "8 towers"}
        | {"vit-and-bert": "ViT-B and BERT-base"},
    ),
    "Branches on one GPU": (
        ("by-hand-gpu", "plain loop", "CapturedStep", ["streams by hand", "fused by hand"]),
        {"image-and-text": "Small ViT and BERT", "resnets": "3 ResNet-18", "towers": "8 towers"}
        | {"experts": "16 experts"},
    ),
    "Many models on one GPU": (
        ("by-hand-gpu", "plain loop", "ParallelTrainer", ["streams by hand", "fused by hand"]),
        {"lenets": "64 LeNets", "transformers": "64 transformers", "convnets": "32 convnets"}
        | {"lstms": "64 LSTMs"},
    ),
}


def times_of(file, workload):
    """Return each contender's milliseconds."""
    text = (ROOT / f"profiles/results/{file}.md").read_text()
    section = text.partition(f"\n## {workload}\n")[2].partition("\n## ")[0]
    return {
        name: float(time) for name, time in re.findall(r"^\| (.+?) \| ([\d.]+) ", section, re.M)
    }


def main(path=ROOT / "docs/pictures/speed.png"):
    figure = Figure((12, 3.4), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        (file, baseline, ours, experts), labels = panel
        tables = [times_of(file, workload) for workload in labels]
        for shift, name, ways in ((-0.2, "branchpar", [ours]), (0.2, "by hand", experts)):
            speeds = [t[baseline] / min(t[way] for way in ways if way in t) for t in tables]
            places = [row + shift for row in range(len(speeds))]
            axes.bar_label(axes.barh(places, speeds, 0.38, label=name), fmt="%.3gx", padding=2)
        axes.set_yticks(range(len(labels)), labels.values())
        axes.set(title=title, xlabel=f"times the speed of {baseline}")
        axes.invert_yaxis()
        axes.margins(x=0.27)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
