"""A picture of the embeddings that the cases of a sweep learn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from otaflsim.core.lazy import torch
from otaflsim.core.settings import Table
from otaflsim.papers.kinds import Outcome, Recipe
from otaflsim.papers.request import Request, version_of

if TYPE_CHECKING:
    import pandas as pd

    from otaflsim.experiments.sweeps.jobs import Job

_CLASSES_SHOWN = 4
_SAMPLES_SHOWN = 120


@dataclass(frozen=True)
class Embedding(Recipe):
    config: Table
    quick: Table

    def make(self, request: Request) -> Outcome:
        import pandas as pd

        from otaflsim.figures.embedding import draw_embeddings

        self.refuse_cells(request)
        sweep = request.sweep(self.name, request.adapt(self.config, self.quick))
        if any(job.status() != "done" for job in sweep.jobs):
            return Outcome([], is_complete=False)
        first_seed = [
            j for j in sweep.jobs if j.point.config.seed == sweep.jobs[0].point.config.seed
        ]
        table = pd.concat(map(_project, first_seed))
        files = [request.out / (request.stem(self.name) + suffix) for suffix in (".png", ".pdf")]
        for file in files:
            draw_embeddings(table, file)
        return Outcome(files)


def _project(job: Job) -> pd.DataFrame:
    """Project test samples of the first classes onto the plane that best fits their centroids.

    The unit is the root-mean-square distance of a test sample from its own centroid, and
    ``separation`` is the mean distance between centroids in that unit; both use every class and
    every dimension.
    """
    import pandas as pd

    from otaflsim.experiments.config import Config
    from otaflsim.experiments.experiment import Experiment
    from otaflsim.experiments.running import train
    from otaflsim.learning.cohort import Batch
    from otaflsim.learning.prototypes import class_means, local_margin

    assert isinstance(job.point.config, Config)
    experiment = Experiment.prepare(job.point.config)
    model = train(experiment, job.folder.path).model
    assert model is not None
    model = model.float().eval()
    test = Batch.of(experiment.federation.test).samples
    with torch.no_grad():
        z = torch.cat([model(x) for x in test.x.split(500)])
    labels, y = test.y.unique(return_inverse=True)
    centroids = class_means(z, y, len(labels))
    spread = (z - centroids[y]).square().sum(1).mean().sqrt()
    shown = centroids[:_CLASSES_SHOWN]
    plane = torch.linalg.svd(shown - shown.mean(0), full_matrices=False).Vh[:2]
    rows = torch.cat([torch.where(y == k)[0][:_SAMPLES_SHOWN] for k in range(len(shown))])
    points = (z[rows] - shown.mean(0)) @ plane.T / spread
    return pd.DataFrame(
        {
            "label": job.point.label,
            "separation": float(local_margin(centroids) / spread),
            "class": test.y[rows].numpy(),
            "first": points[:, 0].numpy(),
            "second": points[:, 1].numpy(),
            "version": version_of(job),
        }
    )
