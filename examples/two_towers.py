"""A text and an image encoder from Hugging Face, side by side. Run `python -m examples.two_towers`.

They are built from small configurations. Those of `from_pretrained` go in the same way.
"""

import torch
from torch.nn.functional import cross_entropy, normalize
from transformers import BertConfig, BertModel, ViTConfig, ViTModel

from branchpar import Args, Each, ParallelBranches, describe


def encoders():
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    text = BertModel(BertConfig(vocab_size=100, **small))
    return {"text": text, "image": ViTModel(ViTConfig(image_size=32, patch_size=8, **small))}


def batch():
    mask = (torch.arange(6) < torch.randint(3, 7, (8, 1))).long()
    tokens = {"input_ids": torch.randint(1, 100, (8, 6)), "attention_mask": mask}
    return tokens, torch.randn(8, 3, 32, 32)


def loss_of(outputs):
    text, image = (normalize(outputs[name].pooler_output) for name in ("text", "image"))
    return cross_entropy(10 * text @ image.T, torch.arange(len(text), device=text.device))


def main():
    torch.manual_seed(0)
    towers = ParallelBranches(encoders(), devices="auto")
    optimizer, (tokens, pixels) = torch.optim.Adam(towers.parameters(), 3e-3), batch()
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        # Each encoder gets its own keywords, and gives back its own kind of ModelOutput.
        outputs = towers(Each({"text": Args(**tokens), "image": Args(pixel_values=pixels)}))
        (loss := loss_of(outputs)).backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"{describe(towers)}\n\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return losses


if __name__ == "__main__":
    main()
