import copy

import pytest
import torch

from otaflsim import Config, InputError
from otaflsim.data import Federation, Samples
from otaflsim.experiments import chunks
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.trainer import Trainer
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.algorithms.fomaml import Fomaml
from otaflsim.learning.engine import Engine
from otaflsim.links import SCHEMES

SMALL = {"batch_size": 8, "warmup_rounds": 1, "pretraining_rounds": 1, "chains": 2}
SMALL |= dict.fromkeys(("local_steps", "head_steps", "fine_tune_steps", "personal_steps"), 1)


@pytest.fixture(autouse=True)
def free_memory(monkeypatch):
    monkeypatch.setattr(chunks, "_free_bytes", lambda device: 2**33)


def trainer(name="fomaml", clients=4, device="cpu", **keys):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(clients, 12, 1, 16, 16, generator=generator)
    samples = [Samples(own, torch.arange(12) % 3) for own in x]
    fields = type(ALGORITHMS.build(name)).model_fields
    table = {
        "algorithm": {"name": name} | {key: v for key, v in SMALL.items() if key in fields},
        "model": {"name": "cnn", "channels": [2, 2], "hidden": 4, "norm": "batch"},
        "link": {"scheme": "digital"} if name == "pfedhn" else {},
        "clients_per_round": clients,
        "dtype": "float64",
    }
    data = Federation(samples, samples, 3, "")
    experiment = Experiment.prepare(Config.parse(table | keys), federation=data)
    module = copy.deepcopy(experiment.module).to(device, torch.float64)
    return Trainer(experiment.config, data.to(device, torch.float64), module, None)


def two_rounds(trainer):
    server = trainer.start()
    for round in range(2):
        server, _ = trainer.step(server, round)
    return server["weights"].cpu(), trainer.evaluate(server, 2)


def waits(gpu, name, clients, **keys):
    """How often the host waits for a device, whose results must be the CPU's."""
    with gpu:
        remote = trainer(name, clients, "meta", **keys)
        gpu.waits = 0
        result = two_rounds(remote)
    torch.testing.assert_close(result, two_rounds(trainer(name, clients, **keys)))
    return gpu.waits


@pytest.mark.parametrize("name", ALGORITHMS.builtin)
def test_an_algorithm_stays_on_the_device_and_waits_for_no_single_client(gpu, name):
    builds_a_tree_for_each_client = name == "pfedgp"
    assert (waits(gpu, name, 2) < waits(gpu, name, 4)) == builds_a_tree_for_each_client


LINKS = [{"scheme": scheme} for scheme in SCHEMES.builtin]
LINKS += [{"impairments": effects} for effects in ({"timing": 1.5}, {"cfo": 0.01, "clip_db": 6})]


@pytest.mark.parametrize("link", LINKS, ids=str)
def test_a_link_waits_for_no_single_client(gpu, link):
    # A bias before a norm has a gradient of pure rounding, whose sign a vote would send.
    keys = {"link": link | {"downlink": {"snr_db": 30}}, "model": "mlp"}
    assert 0 < waits(gpu, "fedsgd", 2, **keys) == waits(gpu, "fedsgd", 4, **keys)


@pytest.mark.parametrize(
    "link",
    [
        {"compressor": "projection", "scaling": "first-round", "scheduling": "best-norm"},
        {"scheme": "inversion", "compressor": "rand-k", "scheduling": "energy-queue"},
        {"scheme": "digital", "compressor": "top-k", "scheduling": "round-robin"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*scaled for an average")
def test_a_link_with_state_gives_the_cpus_result_on_a_device(gpu, link):
    keys = {"link": link | {"error_feedback": True}, "model": "mlp", "clients_per_round": 2}
    assert waits(gpu, "fedsgd", 4, **keys) > 0


def test_the_pretend_gpu_notices_reads_copies_and_host_tensors(gpu):
    with gpu:
        x = torch.ones(3).to("meta")
        assert float(x.sum()) == 3
        assert gpu.waits == 2
        with pytest.raises(AssertionError, match="mixes devices"):
            x + torch.ones(3)


@pytest.mark.parametrize("name", ALGORITHMS.builtin)
def test_cuda_equals_the_cpu(name, cuda, monkeypatch):
    monkeypatch.undo()
    torch.testing.assert_close(two_rounds(trainer(name, 4, cuda)), two_rounds(trainer(name)))


def test_chunks_follow_the_batch_on_a_cpu_and_free_memory_elsewhere(monkeypatch):
    def size(device, samples, free=0):
        monkeypatch.setattr(chunks, "_free_bytes", lambda device: free)
        engine = Engine(torch.nn.Linear(1000, 1000, device=device))
        return chunks.Chunks(None, engine, torch.empty(2, 1000, device=device), samples).size

    assert size("cpu", 8) > size("cpu", 80) > size("cpu", 10**6) == 1
    assert size("meta", 32, 2**32) == 4 * size("meta", 32, 2**30) > size("meta", 32, 0) == 1


def holding_at_most(count, monkeypatch):
    """Make the device fail on larger chunks, and return the sizes that it is then given."""
    sizes = []

    def limited(method):
        def call(self, server, cohort, *inputs):
            sizes.append(len(cohort.clients))
            if len(cohort.clients) > count:
                raise torch.OutOfMemoryError
            return method(self, server, cohort, *inputs)

        return call

    for name in ("local", "predict"):
        monkeypatch.setattr(Fomaml, name, limited(getattr(Fomaml, name)))
    return sizes


def test_chunks_shrink_for_good_when_memory_runs_out(monkeypatch):
    expected = two_rounds(trainer())
    sizes = holding_at_most(2, monkeypatch)
    torch.testing.assert_close(two_rounds(trainer()), expected)
    assert sizes == [4, 2, 2, 2, 2, 4, 2, 2]


@pytest.mark.parametrize(
    ("count", "keys", "key"), [(2, {"chunk_size": 3}, "chunk_size"), (0, {}, "device")]
)
def test_memory_that_no_chunk_can_mend_is_named(count, keys, key, monkeypatch):
    holding_at_most(count, monkeypatch)
    with pytest.raises(InputError, match=f"^{key}: .*out of memory"):
        two_rounds(trainer(**keys))
