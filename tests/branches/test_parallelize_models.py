"""parallelize on models from torchvision and Hugging Face, in training and in eval."""

import copy

import pytest
import torch

from branchpar import parallelize
from tests.loop import assert_close, loss_of, runs_as, seed, state_of

pytestmark = pytest.mark.real_devices


def vision(name, size, **options):
    def make():
        models = pytest.importorskip("torchvision.models")
        return models.get_model(name, num_classes=5, **options), {
            "x": torch.randn(2, 3, size, size)
        }

    return make


def clip():
    transformers = pytest.importorskip("transformers")
    small = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = small | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 49, "pad_token_id": 0}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=small | {"image_size": 32, "patch_size": 8}
    )
    inputs = {"input_ids": torch.randint(2, 50, (2, 7)), "pixel_values": torch.randn(2, 3, 32, 32)}
    return transformers.CLIPModel(config), inputs | {"return_loss": True}


MODELS = {
    "googlenet": vision("googlenet", 64, init_weights=False, transform_input=True),
    "inception_v3": vision("inception_v3", 299, init_weights=False),
    "resnet50": vision("resnet50", 64),
    "squeezenet": vision("squeezenet1_1", 64),
    "deeplabv3": vision("deeplabv3_resnet50", 32, weights_backbone=None, aux_loss=True),
    "clip": clip,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", ["eager", pytest.param("static", marks=pytest.mark.gpus(1))])
def test_it_gives_what_the_model_gives(name, how, device, monkeypatch):
    if device.type == "cpu" and name not in ("squeezenet", "clip"):
        pytest.skip("too slow without a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    model, inputs = MODELS[name]()
    # Sums of gradients may round differently, which deep batch norms would magnify in float32.
    model.to(device, torch.float64)
    for module in model.modules():  # A replay's draws need not be the loop's very numbers.
        if isinstance(module, torch.nn.Dropout) and how == "static":
            module.p = 0.0
    fast = parallelize(copy.deepcopy(model), static=how == "static")
    assert list(fast.state_dict()) == list(model.state_dict())

    def varied(value):
        if not isinstance(value, torch.Tensor):
            return value
        return (
            torch.randn_like(value.double()).to(device)
            if value.is_floating_point()
            else value.to(device)
        )

    for is_training in (True, False):
        for call in range(8 if how == "static" else 3):
            arguments, results = {key: varied(value) for key, value in inputs.items()}, []
            for net in (fast, model):
                seed(call)
                net.train(is_training).zero_grad()
                with torch.set_grad_enabled(is_training):
                    results.append(net(**arguments))
                if is_training:
                    loss_of(results[-1]).backward()
            assert type(results[0]) is type(results[1])
            assert_close(*results, rtol=1e-6, atol=1e-8)
            assert_close(state_of(fast), state_of(model), rtol=1e-5, atol=1e-7)
        assert set(runs_as(fast)) == {"replay" if how == "static" else "eager"}
