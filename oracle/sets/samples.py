"""How a set of videos is held once each has been measured."""

from collections.abc import Mapping, Sequence

import numpy as np

# Figures and small arrays, by name. One that does not apply is absent.
Sample = dict[str, np.ndarray]
# By prompt, a seed each.
Samples = Mapping[str, Sequence[Sample]]
# By measure and prompt, a value a seed.
Values = dict[str, dict[str, np.ndarray]]
