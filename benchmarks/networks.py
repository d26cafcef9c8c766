"""Networks for 28×28 digits that a user would bring as torch modules."""

from torch import Tensor, nn


def layernorm() -> nn.Module:
    dense = nn.Linear(784, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(nn.Flatten(), *dense)


class Transformer(nn.Module):
    """One encoder layer that reads an image as 14 tokens, each of two rows."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(56, 32), nn.Linear(32, 10)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(x.view(len(x), 14, -1))).mean(1))
