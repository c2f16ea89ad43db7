"""The arguments that give diffusers' Euler scheduler our sigmas. A card names them, and need not import diffusers."""

TRAINING_STEPS = 1000


def scheduler_arguments(steps: int, shift: float, renoise: bool) -> dict[str, float | bool]:
    """The scheduler spreads its sigmas from 1 down to its own smallest, shifts them by k, and stretches them to end
    at `shift_terminal`. That equals our schedule where r k^2 - 999 (1 - r) k + 999 = 0, with r as below.
    """
    if steps == 1:  # The stretch would divide by zero.
        return {"stochastic_sampling": renoise}
    r = (shift - 1) * (steps - 1) / (shift * steps)
    b = (TRAINING_STEPS - 1) * (1 - r)
    k = 2 * (TRAINING_STEPS - 1) / (b + (b * b - 4 * (TRAINING_STEPS - 1) * r) ** 0.5)
    return {"shift": k, "shift_terminal": shift / (steps + shift - 1), "stochastic_sampling": renoise}
