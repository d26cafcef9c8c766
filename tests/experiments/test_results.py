"""What a run reports and returns, against the returned model and the clients' own data."""

import numpy as np
import pytest
import torch
from torch import nn

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.algorithms.fedsgd import FedSgd

pytestmark = pytest.mark.usefixtures("seeded_torch")

PRIVATE = {"local", "fedproto", "fed-distill", "fedper", "fedrep", "fedbn", "lg-fedavg"}


def test_accuracy_is_the_mean_over_clients_and_the_pooled_one_has_its_own_column(
    make_clients, exact
):
    clients = make_clients(count=5)
    result = otaflsim.run(exact("fedavg", local_steps=2), None, nn.Linear(4, 3), clients)
    hits = [(result.model(x).argmax(1) == y).double() for *_, x, y in clients]
    mean, pooled = np.mean([own.mean() for own in hits]), torch.cat(hits).mean().item()
    assert mean != pytest.approx(pooled)
    last = result.metrics.iloc[-1]
    assert (last.accuracy, last.accuracy_pooled) == pytest.approx((mean, pooled))


def test_the_pooled_accuracy_is_selected_at_the_best_validation_round(tiny):
    config = tiny(eval_every=1, data__validation_fraction=0.3, link__snr_db=-25)
    rows = otaflsim.run(config).metrics
    for count in range(1, len(rows) + 1):
        best = rows.accuracy_validation[:count].idxmax()
        assert rows.accuracy_selected_pooled[count - 1] == rows.accuracy_pooled[best]
    assert not rows.accuracy_selected_pooled.equals(rows.accuracy_pooled)


@pytest.mark.filterwarnings("ignore:.*no effect")
@pytest.mark.parametrize("name", ALGORITHMS.builtin)
def test_a_model_with_an_untrained_part_is_never_the_result(make_clients, suited, tmp_path, name):
    (config, net), seen = suited(name), []
    out = tmp_path if name in ("local", "fedper") else None
    watch = [lambda _, model: seen.append(model is None)]
    result = otaflsim.run(config | {"rounds": 2}, out, net, make_clients(), callbacks=watch)
    assert {result.model is None, *seen} == {name in PRIVATE}
    assert result.metrics.accuracy.equals(result.metrics.accuracy_mean)
    if out:
        assert otaflsim.load(out, model=net).model is None


def test_a_hypernetwork_without_the_heads_gives_no_model(make_clients, suited):
    config, net = suited("pfedhn")
    config |= {"rounds": 1, "algorithm.private_head": True}
    assert otaflsim.run(config, None, net, make_clients()).model is None


@pytest.mark.parametrize("objective", ["regression", "classification"])
def test_a_score_that_overflows_ends_the_run_as_diverged(objective):
    net, x = nn.Linear(1, 2, bias=False), torch.ones(4, 1)
    net.weight.data = torch.tensor([[1.0], [-1.0]])
    y = torch.ones(4, 2) if objective == "regression" else torch.arange(4) % 2
    config = {"rounds": 1, "objective": objective, "link": "ideal", "algorithm.adapt_steps": 0}
    with pytest.warns(SimulationWarning, match="test_loss is not finite"):
        assert otaflsim.run(config, None, net, [(x, y, 3e38 * x, y)]).status == "diverged"


class InPlace(FedSgd):
    def update(self, server, received):
        server["weights"].sub_(received.update)
        return server


def test_an_algorithm_that_overwrites_the_servers_weights_is_refused(tiny):
    with pytest.raises(InputError, match=r"^algorithm: .*weights in place"):
        otaflsim.run(tiny(algorithm=InPlace()))
