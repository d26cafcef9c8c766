"""The regression tasks of Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning" (2017)."""

import numpy as np

from otaflsim.tasks.base import Client, Tasks


class Sinusoids(Tasks):
    """Regression tasks y = A·sin(x − φ), with x uniform on [−5, 5].

    Each client draws A uniformly from [0.1, 5] and φ from [0, π].
    """

    def draw(self, client: Client) -> tuple[np.ndarray, np.ndarray]:
        amplitude, phase = self.stream(client, "sine").uniform([0.1, 0], [5, np.pi])
        parts = zip(("train", "test"), self.sizes, strict=True)
        x = np.concatenate([self.stream(client, part).uniform(-5, 5, (m, 1)) for part, m in parts])
        return x, amplitude * np.sin(x - phase)
