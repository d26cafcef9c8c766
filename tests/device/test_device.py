import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from otaflsim import Config, InputError, make_link
from otaflsim.core import draws
from otaflsim.core.keys import Key
from otaflsim.data import Federation, Samples
from otaflsim.experiments import chunks
from otaflsim.experiments.dense_route import DenseRoute
from otaflsim.experiments.experiment import Experiment
from otaflsim.experiments.hardware import Workers
from otaflsim.experiments.running import train
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.learning.algorithms.fomaml import Fomaml
from otaflsim.learning.dense.work import DenseWork
from otaflsim.learning.engine import Engine
from otaflsim.learning.models.base import seeded
from otaflsim.links import SCHEMES

SMALL = {"batch_size": 8, "warmup_rounds": 1, "pretraining_rounds": 1, "chains": 2}
SMALL |= dict.fromkeys(("local_steps", "head_steps", "fine_tune_steps", "personal_steps"), 1)


@pytest.fixture(autouse=True)
def free_memory(monkeypatch):
    monkeypatch.setattr(chunks, "_memory_bytes", lambda device: 2**33)


def prepared(name="fomaml", clients=4, **keys):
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
    return Experiment.prepare(Config.parse(table | keys), federation=data)


def trainer(name="fomaml", clients=4, device="cpu", **keys):
    experiment = prepared(name, clients, **keys)
    experiment.module.double()  # the pretend GPU cannot change a parameter's type in place
    return experiment.trainer_on(torch.device(device))


def two_rounds(trainer):
    state = trainer.step(trainer.step(trainer.start).state).state
    return state.server["weights"].cpu(), trainer.evaluate(state)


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
LINKS += [{"impairments": effects} for effects in ({"timing": 1.5}, {"cfo": 0.005, "clip_db": 6})]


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


DENSE = [
    (name, {"model": {"name": "mlp", "hidden": hidden}})
    for name, hidden in (("fedsgd", []), ("fomaml", [40, 50]), ("maml", [7]))
]


@pytest.mark.parametrize(("name", "keys"), DENSE)
def test_the_dense_route_waits_for_no_single_client(gpu, name, keys):
    assert trainer(name, **keys).dense
    assert waits(gpu, name, 2, **keys) == waits(gpu, name, 4, **keys)


@pytest.mark.parametrize(("name", "keys"), DENSE)
def test_the_dense_route_on_cuda_equals_the_cpu(name, keys, cuda):
    on_each = (two_rounds(trainer(name, 4, device, **keys)) for device in (cuda, "cpu"))
    torch.testing.assert_close(*on_each)


def test_runs_in_lockstep_on_a_device_equal_their_separate_runs(gpu):
    def runs(device):
        return [trainer(model="mlp", device=device, link={"snr_db": snr}) for snr in (0, 10, 20)]

    with gpu:
        team = runs("meta")
        DenseRoute.unite([(run.dense, run.start.server["weights"]) for run in team])
        found = [two_rounds(run) for run in team]
    torch.testing.assert_close(found, [two_rounds(run) for run in runs("cpu")])


def test_the_dense_routes_chunks_shrink_when_memory_runs_out(monkeypatch):
    expected, sizes, uploads = two_rounds(trainer(model="mlp")), [], DenseWork.uploads

    def limited(self, runs, round, clients):
        sizes.append(len(clients))
        if len(clients) > 2:
            raise torch.OutOfMemoryError
        return uploads(self, runs, round, clients)

    monkeypatch.setattr(DenseWork, "uploads", limited)
    torch.testing.assert_close(two_rounds(trainer(model="mlp")), expected)
    assert sizes == [4, 2, 2, 2, 2]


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


def test_chunks_follow_the_batch_on_a_cpu_and_the_memory_elsewhere(monkeypatch):
    def size(device, samples, free=0):
        monkeypatch.setattr(chunks, "_memory_bytes", lambda device: free)
        engine = Engine(torch.nn.Linear(1000, 1000, device=device))
        x = torch.empty(2, 1000, device=device)
        return chunks.Chunks(Workers(1, side_by_side=False), None, engine, x, samples).size

    assert size("cpu", 8) > size("cpu", 800) > size("cpu", 10**6) == 1
    assert size("meta", 32, 2**32) // 4 == size("meta", 32, 2**30) > size("meta", 32, 0) == 1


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


def test_a_resumed_run_keeps_the_chunks_that_had_shrunk(monkeypatch, tmp_path):
    sizes = holding_at_most(2, monkeypatch)
    train(prepared(rounds=1, device="cpu"), tmp_path)
    sizes.clear()
    train(prepared(rounds=2, device="cpu"), tmp_path)
    assert sizes == [2, 2, 2, 2]  # a round and an evaluation


class Convolutions(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "convolution" in str(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["fomaml", "maml"])
def test_the_convolutions_of_a_chunk_do_not_grow_with_its_unequal_clients(gpu, name):
    def convolutions(clients):
        x, y = torch.randn(20, 1, 16, 16), torch.arange(20) % 3
        samples = [Samples(x[: 8 + n], y[: 8 + n]) for n in range(clients)]
        data = Federation(samples, samples, 3, "")
        ready = Experiment.prepare(Config.parse({"algorithm": name}), federation=data)
        with gpu:
            remote = ready.trainer_on(torch.device("meta"))
            with Convolutions() as seen:
                remote.evaluate(remote.step(remote.start).state)
        return seen.count

    assert 0 < convolutions(2) == convolutions(6)


def test_large_draws_are_made_on_the_device_with_the_cpus_law(gpu, host_draws, monkeypatch):
    host_draws.undo()
    sites, on_host = [], Key.torch
    monkeypatch.setattr(Key, "torch", lambda key, site="cpu": sites.append(site) or on_host(key))
    with gpu:
        like = torch.zeros(1).to("meta")
        small = draws.normal([Key(0)], 100, like).cpu()
        assert not sites
        batch = draws.Draws(Key(0), range(1))
        normal = draws.normal([Key(0), Key(1)], draws.LARGE, like).cpu()
        uniform = batch.uniform(draws.LARGE, like).cpu()[0]
        noise = torch.view_as_real(batch.noise(draws.LARGE // 2, like.device).cpu()) * 2**0.5
    assert sites == [like.device] * 4
    assert torch.equal(small, draws.normal([Key(0)], 100, torch.zeros(1)))
    for values, law in ((normal[0], "norm"), (noise.flatten(), "norm"), (uniform, "uniform")):
        assert stats.kstest(values, law).pvalue > 1e-3
    assert not torch.equal(*normal)


@pytest.mark.parametrize("scheme", ["analog", "digital"])
def test_a_large_upload_on_cuda_repeats_and_has_the_cpus_error(cuda, host_draws, scheme):
    host_draws.undo()
    updates = torch.randn(4, 4 * draws.LARGE, generator=Key(0).torch())
    link = make_link({"scheme": scheme, "snr_db": 10})
    first, again = (link.aggregate(updates.to(cuda)) for _ in range(2))
    assert torch.equal(first.estimate, again.estimate)
    # Each mean square has a relative standard error of at most √(2/d).
    assert first.mse == pytest.approx(link.aggregate(updates).mse, rel=8 / len(updates[0]) ** 0.5)


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 4, padding_idx=0)
        self.body = torch.nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)

    def forward(self, x):
        return self.body(self.table(x)).mean(1)


def attending(clients):
    x, y = torch.randint(5, (clients + 8, 6), generator=Key(0).torch()), torch.arange(12) % 3
    samples = [Samples(x[n : n + 8 - (n == 1)], y[: 8 - (n == 1)]) for n in range(clients)]
    config, data = Config.parse({"dtype": "float64"}), Federation(samples, samples, 3, "")
    with seeded(Key(0)):
        return Experiment.prepare(config, Attending().double(), federation=data)


def test_a_model_under_vmap_stays_on_the_device_and_waits_for_no_single_client(gpu):
    counts = []
    for ready in map(attending, (3, 6)):
        with gpu:
            remote = ready.trainer_on(torch.device("meta"))
            gpu.waits = 0
            result = two_rounds(remote)
        counts.append(gpu.waits)
        assert not remote.task.engine._run.has_looped
        torch.testing.assert_close(result, two_rounds(ready.trainer_on(torch.device("cpu"))))
    assert counts[0] == counts[1]


def test_a_model_under_vmap_on_cuda_equals_the_cpu(cuda, monkeypatch):
    monkeypatch.undo()
    on_gpu, on_cpu = map(attending(4).trainer_on, (cuda, torch.device("cpu")))
    torch.testing.assert_close(two_rounds(on_gpu), two_rounds(on_cpu))
