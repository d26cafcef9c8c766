"""What an algorithm declares to the checks: its refusals, and the keys that cannot act."""

import pytest
import torch

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.experiments import tables
from otaflsim.experiments.checks import warn_of_unused_link
from otaflsim.experiments.config import parse_run
from otaflsim.experiments.experiment import Experiment
from otaflsim.learning.algorithms import ALGORITHMS, Algorithm, Upload
from otaflsim.links import SCHEMES

WARM = {"name": "metavers", "shots": 2, "warmup_rounds": 3}
COLD = WARM | {"warmup_rounds": 0}
ONE_STEP = {"local_steps": 1}


class Namesake(Algorithm):
    """A plug-in whose own keys have the names of built-in algorithms' keys."""

    components: tuple[str, ...] = ("body", "head")
    pretraining_rounds: int = 1000
    fine_tune_rate: float = 0.1
    batch_size: int = 1
    uses_prototypes = True

    def local(self, server, cohort):
        return Upload(cohort.gradient(cohort.weights, cohort.batch(8))[0])

    def update(self, server, received):
        return server | {"weights": server["weights"] - 0.1 * received.update}


def prepare(config, **arguments):
    return Experiment.prepare(parse_run(tables.read(config)), **arguments)


def outcome(config):
    result = otaflsim.run(config | {"dtype": "float64"})
    weights = torch.nn.utils.parameters_to_vector(result.server_model.parameters())
    return pytest.approx([*weights.tolist(), *result.metrics["loss"][1:]], rel=1e-9)


def normalised():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 4))


def without_model(config):
    return {key: value for key, value in config.items() if not key.startswith("model")}


def test_a_plug_ins_keys_mean_nothing_to_the_checks(tiny):
    config = without_model(tiny(rounds=1, algorithm=Namesake()))
    assert otaflsim.run(config, model=normalised()).status == "done"
    assert otaflsim.Config(algorithm=Namesake(), data={"novel_classes": True}).novel


def test_the_built_in_keys_of_those_names_are_still_checked(tiny):
    with pytest.raises(InputError, match=r"^algorithm\.pretraining_rounds: 240 leaves none of"):
        prepare(tiny(algorithm="lg-fedavg"))
    with pytest.raises(InputError, match=r"^algorithm\.fine_tune_rate: new clients"):
        prepare(tiny(algorithm=WARM | {"fine_tune_rate": 0.1}, data__novel_classes=True))
    with pytest.raises(InputError, match=r"^algorithm\.ways: .*more than 3"):
        prepare(tiny(algorithm=COLD | {"ways": 5}))
    with pytest.raises(InputError, match=r"^algorithm\.batch_size .* too few for BatchNorm"):
        prepare(without_model(tiny(algorithm__batch_size=1)), model=normalised())


@pytest.mark.parametrize(
    ("rounds", "algorithm", "key", "value"),
    [
        (3, WARM, "gamma", 0.0),
        (3, WARM, "margin", 9.0),
        (3, WARM, "margin_uplink", "air"),
        (3, WARM, "margin_window", 1),
        (3, COLD, "margin_window", 3),
        (3, COLD, "halve_every", 3),
        (1, COLD, "optimizer.beta1", 0.5),
        (1, {"name": "fomaml"}, "optimizer.momentum", 0.5),
        (1, {"name": "fedopt", **ONE_STEP}, "optimizer.beta2", 0.5),
        (2, {"name": "fedavg", **ONE_STEP}, "momentum", 0.5),
        (1, {"name": "fedproto", **ONE_STEP}, "penalty", 3.0),
    ],
)
def test_a_key_that_changes_nothing_is_named(tiny, rounds, algorithm, key, value):
    config = tiny(rounds=rounds, eval_every=3, algorithm=algorithm)
    with pytest.warns(SimulationWarning, match=rf"^algorithm\.{key}: no effect .*; \w+") as caught:
        changed = outcome(config | {f"algorithm.{key}": value})
    assert len(caught) == 1 and changed.expected == outcome(config)


@pytest.mark.parametrize(
    ("rounds", "algorithm", "key", "value"),
    [
        (4, WARM, "gamma", 0.0),
        (3, COLD, "halve_every", 2),
        (1, COLD, "ways", 2),
        (2, {"name": "fomaml"}, "optimizer.momentum", 0.5),
        (1, {"name": "fedrep", "head_steps": 2, **ONE_STEP}, "momentum", 0.5),
        (2, {"name": "fedproto", **ONE_STEP}, "penalty", 3.0),
    ],
)
def test_a_key_that_only_just_acts_draws_no_warning(tiny, rounds, algorithm, key, value):
    config = tiny(rounds=rounds, eval_every=4, algorithm=algorithm)
    assert outcome(config | {f"algorithm.{key}": value}).expected != outcome(config)


@pytest.mark.parametrize(
    "algorithm",
    [
        *(name for name in ALGORITHMS.builtin if name not in ("lg-fedavg", "fedbn")),
        WARM | {"warmup_rounds": 1, "gamma": 0.2, "fine_tune_rate": 0.1},
        COLD | {"gamma": 1, "margin": 9.0, "ways": 3},
        {"name": "maml", "alpha": 0, "inner_steps": 2, "adapt_steps": 3},
        {"name": "fedavg", "momentum": 0, **ONE_STEP},
    ],
    ids=str,
)
def test_defaults_and_honoured_keys_draw_no_warning_even_when_written_out(tiny, algorithm, recwarn):
    prepare(prepare(tiny(rounds=1, algorithm=algorithm, link="ideal")).config)
    assert not [entry for entry in recwarn if entry.category is SimulationWarning]


@pytest.mark.parametrize(
    ("link", "named"),
    [
        ({}, None),
        ({"scheme": "ideal"}, None),
        ({"scheduling": "best-channel", "channel": "rician"}, None),
        ({"scheduling": "best-channel", "snr_db": 0}, "link.snr_db"),
        ({"snr_db": -20, "privacy": {"clip_norm": 0.01}}, "link.snr_db, link.privacy.clip_norm"),
        ({"sigma_g": 0.5}, "link.sigma_g"),
        ({"channel": "rician"}, "link.channel.name"),
        ({"scheme": "ideal", "downlink": {"snr_db": 0}}, "link.downlink.snr_db"),
        *(({"scheme": name}, "link.scheme") for name in list(SCHEMES.builtin)[2:]),
    ],
)
def test_a_link_under_an_algorithm_that_sends_nothing_is_named(tiny, link, named, recwarn):
    warn_of_unused_link(
        parse_run(tables.read(tiny(algorithm="local", clients_per_round=2, link=link)))
    )
    said = [str(entry.message) for entry in recwarn if entry.category is SimulationWarning]
    assert [text.partition(": no effect")[0] for text in said] == ([named] if named else [])
