"""Do the clients' losses fall in every round, as Theorem 1 of the MetaVers supplement says?

It trains as the theorem assumes: every client in every round, plain gradient steps, a fixed margin
and an ideal link. A client's expected loss is its mean over fixed episodes. It takes 3 minutes.

    python learning/metavers_descent.py --out runs/descent [--quick]
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

import otaflsim
from otaflsim.core.keys import Key
from otaflsim.data.episodes import Episode, draw_episode
from otaflsim.experiments.experiment import load_data
from otaflsim.learning import prototypes

RATES, EPISODES, SHOTS, QUERIES, WAYS, MARGIN = (0.1, 0.01, 0.001), 16, 5, 10, 3, 0.75
CONFIG = {
    "eval_every": 1,
    "clients_per_round": 10,
    "data": {"clients": 10, "partition": "classes", "classes_per_client": WAYS},
    "model": {"name": "mlp", "hidden": [32]},
    "link": {"scheme": "ideal"},
}
ALGORITHM = {"name": "metavers", "optimizer": "sgd", "shots": SHOTS, "queries": QUERIES}
ALGORITHM |= {"margin": MARGIN, "warmup_rounds": 0}


def episode_loss(model: nn.Module, episode: Episode) -> Tensor:
    """(L_S + L_T)/2."""
    z, y = model(episode.samples.x), episode.samples.y
    triplet = prototypes.triplet_loss(z, y, prototypes.class_means(z, y, WAYS), MARGIN)
    return (prototypes.prototype_loss(z, y, episode.support_size, WAYS) + triplet) / 2


def losses(rate: float, seed: int, rounds: int) -> Tensor:
    """Each client's loss before the first round and after each: [rounds + 1, clients]."""
    changes = {"seed": seed, "rounds": rounds, "algorithm": ALGORITHM | {"learning_rate": rate}}
    config, rng, history = otaflsim.Config.parse(CONFIG | changes), Key(seed).numpy(), []
    episodes = [
        [draw_episode(own, rng, shots=SHOTS, queries=QUERIES, ways=WAYS) for _ in range(EPISODES)]
        for own in load_data(config).train
    ]

    @torch.no_grad()
    def record(row: object, model: nn.Module) -> None:
        history.append([[float(episode_loss(model, e)) for e in own] for own in episodes])

    otaflsim.run(config, callbacks=[record])
    return torch.tensor(history).mean(2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/descent"), help="output folder")
    parser.add_argument("--quick", action="store_true", help="2 rounds of one seed")
    options = parser.parse_args()
    rows = []
    for rate, seed in product(RATES, range(1 if options.quick else 3)):
        each = losses(rate, seed, 2 if options.quick else 100)
        rows.append(
            {"rate": rate, "seed": seed, "first": float(each[0].mean())}
            | {"last": float(each[-1].mean())}
            | {"client_rises": float((each.diff(dim=0) > 0).double().mean())}
            | {"mean_rises": float((each.mean(1).diff() > 0).double().mean())}
        )
    options.out.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows)
    stamped = table.assign(version=otaflsim.__version__)
    stamped.to_csv(options.out / "metavers-descent.csv", index=False)
    print(table.drop(columns="seed").groupby("rate").agg(["mean", "sem"]).round(3))
