"""The Flower example against Flower's own FedAvg, with messages handed over in this process."""

import runpy

import numpy as np
import pytest

from otaflsim import make_link

SIZES = (10, 200, 30)
# The typer that Flower asks for imports names that click has since deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:'click:DeprecationWarning:typer")


@pytest.fixture
def train(root, monkeypatch):
    """Three rounds in which each client moves halfway to its own target."""
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAvg
    from flwr.supercore.task_identity import TaskIdentity

    for name in ("_task_id", "_run_id", "_node_id"):  # a ServerApp's process would have these
        monkeypatch.setattr(TaskIdentity, name, 1)
    over_the_air = runpy.run_path(str(root / "learning" / "flower_strategy.py"))["OverTheAir"]

    class Grid:
        def __init__(self, nodes, pull):
            self.nodes, self.pull = nodes, pull

        def get_node_ids(self):
            return self.nodes

        def send_and_receive(self, messages, timeout):
            return [self.reply(message) for message in messages]

        def reply(self, message):
            client = self.nodes.index(message.metadata.dst_node_id)
            weights, count = message.content["arrays"].to_numpy_ndarrays()
            weights = weights + self.pull * (client * np.arange(6.0).reshape(2, 3) - weights)
            arrays = ArrayRecord([weights, np.asarray(count + 2)])
            metrics = MetricRecord({"num-examples": SIZES[client], "client-id": client})
            return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def run(table=None, nodes=(2**63 + 5, 77, 12), pull=0.5):
        options = {"fraction_evaluate": 0.0}
        strategy = over_the_air(make_link(table), 3, **options) if table else FedAvg(**options)
        start = ArrayRecord([np.ones((2, 3)), np.array(0)])
        return strategy.start(Grid(nodes, pull), start, 3).arrays.to_numpy_ndarrays()

    return run


def test_on_an_ideal_link_it_is_fedavg(train):
    for ours, theirs in zip(train({"scheme": "ideal"}), train(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_fading_scales_the_step_and_not_the_model(train):
    assert np.array_equal(train({"snr_db": 10}, pull=0)[0], np.ones((2, 3)))


def test_a_noisy_run_with_a_state_repeats_whatever_the_node_ids(train):
    table = {"scheme": "cotaf", "snr_db": 10, "error_feedback": True}
    weights, _ = train(table)
    np.testing.assert_allclose(weights, train(table, nodes=(3, 9, 4))[0])
    assert not np.allclose(weights, train()[0], rtol=1e-3)
