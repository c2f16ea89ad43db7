"""For fitting a small VAE in closed form: gradient descent would need hours to get as far."""

import torch
import torch.nn.functional as F
from torch import Tensor

PATCHES_PER_FIT = 60_000


def principal_components(rows: Tensor, count: int) -> Tensor:
    components = torch.linalg.eigh(rows.double().T.cov()).eigenvectors.flip(1).T[:count]
    # An eigenvector's sign is up to the LAPACK build; a fixed probe decides it here.
    probe = torch.arange(1.0, rows.shape[1] + 1).double().sqrt()
    return components * (components @ probe).sign()[:, None]


def least_squares(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and a bias. The ridge keeps a decoder from amplifying the small errors of a generated latent."""
    inputs = F.pad(inputs.flatten(1), (0, 1), value=1.0).double()
    gram = inputs.T @ inputs
    ridge = 1e-3 * gram.diagonal().mean() * torch.eye(len(gram))
    solution = torch.linalg.solve(gram + ridge, inputs.T @ outputs.double()).T
    return solution[:, :-1], solution[:, -1]


def sample_windows(windows: Tensor) -> Tensor:
    """From [B, C, T, H, W, ...], a fixed sample: [N, C, ...]."""
    windows = windows.movedim(1, 4)
    chosen = torch.randperm(windows.shape[:4].numel(), generator=torch.Generator().manual_seed(0))[:PATCHES_PER_FIT]
    return windows[torch.unravel_index(chosen, windows.shape[:4])]


def pass_through(conv: torch.nn.Conv3d) -> None:
    """Make a causal convolution copy each channel of the current frame and pixel."""
    channels = torch.arange(min(conv.in_channels, conv.out_channels))
    conv.weight[channels, channels, -1, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2] = 1
