import torch
import yaml
from torch import nn

from workflows.debug import precision
from workflows.runtime.world import World

ALONE = World(torch.device("cpu"))


def section(layers=None, **features):
    enabled = {name: {"enabled": True, **keys} for name, keys in features.items()}
    return {"enabled": True, "layers": layers or {"layer_types": ["all"]}, "transformer_engine": enabled}


def load(folder, recipe=None, **sections):
    path = folder / "debug.yaml"
    path.write_text(yaml.safe_dump(sections))
    return precision.load(path if sections else None, recipe)


def attach(folder, model, recipe=None, layers=None, world=ALONE, **features):
    plan = load(folder, recipe, **({"main": section(layers, **features)} if features else {}))
    return plan.attach(model, folder / "statistics.jsonl", world)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def one_layer(inputs=40, outputs=24):
    model = nn.ModuleDict({"fc": nn.Linear(inputs, outputs)})
    model.load_state_dict({"fc.weight": randn(outputs, inputs, seed=1), "fc.bias": randn(outputs, seed=2)})
    return model


def step(probe, model, *batches, number=1):
    """Feeds each batch forward. Returns the figures, without the layer's name."""
    probe.begin_step(number)
    for batch in batches:
        model.fc(torch.as_tensor(batch, dtype=torch.float32))
    return {name.removeprefix("debug/fc_"): value for name, value in probe.end_step().items()}
