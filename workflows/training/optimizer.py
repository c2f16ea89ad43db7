"""AdamW, and Muon for the hidden matrices, over state that is laid out like the weights, so it shards like them."""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from workflows.core.config.schema import OptimizerConfig
from workflows.runtime.sharding import local, share_of, whole

LINEAR_DECAY_SHARE = 0.6
# Matrices of one shape are orthogonalised together, up to this many values at a time.
MUON_BATCH_VALUES = 2**24


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """`linear` holds the rate, then decays it to zero over the last 60% of the steps."""
    progress = (step - 1) / steps
    decay = {
        "constant": 1.0,
        "linear": min((1 - progress) / LINEAR_DECAY_SHARE, 1.0),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[config.schedule]
    return config.lr * decay * min(step / max(config.warmup_steps, 1), 1.0)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration on [B, rows, columns].

    torch.optim.Muon runs it in bfloat16: several times slower on most CPUs, and too coarse for ranks to agree.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer:
    def __init__(
        self,
        config: OptimizerConfig,
        weights: dict[str, nn.Parameter],
        hidden: Collection[Tensor],
        last_step: int = 0,
        experts: Collection[str] = (),
    ) -> None:
        """Muon trains the `hidden` matrices. `last_step` is given if its work ends before the stage does.

        `experts` are how the names of each expert's weights begin. An update reaches only one of them.
        """
        self.config = config
        self.weights = weights
        self.last_step = last_step
        muon_ids = {id(matrix) for matrix in hidden} if config.name == "muon" else set()
        self.by_muon = [name for name, weight in weights.items() if id(weight) in muon_ids]
        self.by_adamw = [name for name, weight in weights.items() if id(weight) not in muon_ids]
        # With beta1 = 0 the first moment is the gradient itself, and takes no memory.
        self.first: dict[str, Tensor] = {}
        if config.betas[0] > 0:
            self.first = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self.second = {name: torch.zeros_like(weights[name]) for name in self.by_adamw}
        self.updates = torch.zeros(1, device="cpu")
        # AdamW's correction of its moments goes by how often those very moments were updated.
        self.updates_of = {prefix: torch.zeros(1, device="cpu") for prefix in experts}

    def state(self) -> dict[str, Tensor]:
        first = {f"first.{name}": moment for name, moment in self.first.items()}
        second = {f"second.{name}": moment for name, moment in self.second.items()}
        updates = {f"{prefix}updates": count for prefix, count in self.updates_of.items()}
        return first | second | updates | {"updates": self.updates}

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Returns the gradient's norm before clipping, over all ranks."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = whole(nn.utils.get_total_norm(gradients))
        scale = (self.config.clip_norm / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_([local(gradient) for gradient in gradients], scale)
        return norm

    @torch.no_grad()
    def step(self, lr: float) -> None:
        gradients = {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}
        by_adamw = {name: gradients[name] for name in self.by_adamw if name in gradients}
        for prefix, updates in self.updates_of.items():
            own = [name for name in gradients if name.startswith(prefix)]
            self._adamw({name: by_adamw.pop(name) for name in own if name in by_adamw}, lr, updates)
            if own:
                updates += 1
        self._adamw(by_adamw, lr, self.updates)
        by_shape = defaultdict(list)
        for name in self.by_muon:
            if name in gradients:
                by_shape[self.weights[name].shape].append(name)
        for shape, names in by_shape.items():
            together = max(MUON_BATCH_VALUES // shape.numel(), 1)
            for start in range(0, len(names), together):
                self._muon({name: gradients[name] for name in names[start : start + together]}, lr)
        self.updates += 1
        for weight in self.weights.values():
            weight.grad = None

    def _adamw(self, gradients: dict[str, Tensor], lr: float, updates: Tensor) -> None:
        if not gradients:
            return
        weights = [local(self.weights[name]) for name in gradients]
        adamw(
            params=weights,
            grads=[local(gradient) for gradient in gradients.values()],
            exp_avgs=[local(self.first.get(name, gradient)) for name, gradient in gradients.items()],
            exp_avg_sqs=[local(self.second[name]) for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=list(updates.to(weights[0].device).repeat(len(weights)).unbind()),
            fused=True,
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=self.config.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, gradients: dict[str, Tensor], lr: float) -> None:
        momentum = self.config.betas[0]
        for name in gradients.keys() & self.first.keys():
            gradient = local(gradients[name])
            average = local(self.first[name]).lerp_(gradient, 1 - momentum)
            gradient.lerp_(average, momentum)  # Nesterov momentum.
        directions = orthogonalise(torch.stack([whole(gradient) for gradient in gradients.values()]))
        # Sized like an AdamW step, so that one learning rate serves both.
        size = 0.2 * max(directions.shape[1:]) ** 0.5
        for name, direction in zip(gradients, directions, strict=True):
            weight = self.weights[name]
            local(weight).mul_(1 - lr * self.config.weight_decay).sub_(share_of(direction, weight), alpha=lr * size)
