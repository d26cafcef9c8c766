"""Two runs share a folder or a point only if they are the same experiment."""

import functools
import json
import pickle
import sys
import textwrap
import threading
import tomllib
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import otaflsim
from otaflsim import InputError
from otaflsim.core.files import write_text
from otaflsim.experiments.store.checkpoint import Checkpoint
from otaflsim.experiments.store.history import History
from otaflsim.experiments.store.identity import identify
from otaflsim.experiments.store.migrate import classes
from otaflsim.experiments.trainer import Trainer
from otaflsim.learning.models import Model
from otaflsim.links.schemes.cotaf import Cotaf
from otaflsim.protocols.base import Step
from otaflsim.protocols.state import RunState

SCHEME = """
from otaflsim.links import Plan, Scheme

class Mine(Scheme):
    def plan(self, csi):
        from .numbers import GAIN
        return Plan(csi.response[:, 0].sgn().conj(), GAIN / len(csi.response))
"""


class Net(Model):
    activation: object = nn.ReLU

    def build(self, shape, classes):
        return nn.Sequential(nn.Linear(shape[0], 8), self.activation(), nn.Linear(8, classes))


def leaky(slope):
    return lambda: nn.LeakyReLU(slope)


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    monkeypatch.setattr("otaflsim.figures.run_summary", lambda _, path: write_text(path, ""))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def bare(tiny):
    """A config that leaves the model open."""
    return {key: value for key, value in tiny(rounds=2).items() if not key.startswith("model")}


def restart():
    for name in [name for name in sys.modules if name.startswith(("mylab", "otaflsim_plugin"))]:
        del sys.modules[name]


@pytest.fixture
def mylab():
    """Writes a user's package, whose scheme takes its gain from another of its files."""

    def write(gain):
        write_text(Path("mylab/__init__.py"), "from mylab.scheme import Mine\n")
        write_text(Path("mylab/scheme.py"), SCHEME)
        write_text(Path("mylab/numbers.py"), f"GAIN = {gain}\n")
        write_text(Path("mine.py"), "from mylab import Mine\n")

    yield write
    restart()


@pytest.mark.parametrize(
    "objects",
    [
        [nn.ReLU, nn.Tanh],
        [functools.partial(nn.LeakyReLU, slope) for slope in (0.1, 0.5)],
        [lambda: nn.LeakyReLU(0.1), lambda: nn.LeakyReLU(0.5)],
        [leaky(0.1), leaky(0.5)],
    ],
    ids=["classes", "partials", "lambdas", "closures"],
)
def test_each_swept_object_gets_its_own_run_once(bare, objects, steps):
    config = bare | {"model.name": f"{__name__}:Net"}
    for _ in range(2):
        results = otaflsim.sweep(config | {"sweep.model.activation": objects}, "out")
    assert len(steps) == 4
    alone = [otaflsim.run(config | {"model.activation": each}).metrics for each in objects]
    assert results["loss"].dropna().tolist() == [run["loss"].iloc[-1] for run in alone]
    assert results["loss"].nunique() == 2


class Holding:
    def __init__(self, held, slope=0.1):
        self.held, self.slope = held, slope

    def __call__(self):
        return nn.LeakyReLU(self.slope)


def test_objects_that_cannot_be_read_are_never_taken_for_each_other(bare):
    def unreadable(slope):
        return Holding((value for value in ()), slope)

    config = bare | {"model.name": f"{__name__}:Net"}
    otaflsim.run(config | {"model.activation": unreadable(0.1)}, "run")
    with pytest.raises(InputError, match=r"model\.activation content .* unreadable generator"):
        otaflsim.run(config | {"model.activation": unreadable(0.5)}, "run")
    both = {"sweep.model.activation": [unreadable(0.1), unreadable(0.5)]}
    assert otaflsim.sweep(config | both, "sweep")["loss"].nunique() == 2


def test_a_lock_or_a_log_hides_nothing_else_of_an_object(bare, steps):
    config = bare | {"model.name": f"{__name__}:Net"}
    with Path("log.txt").open("w") as log:
        for _ in range(2):
            otaflsim.run(config | {"model.activation": Holding([threading.Lock(), log])}, "run")
        assert steps == [0, 1]
        with pytest.raises(InputError, match=r"model\.activation content"):
            otaflsim.run(config | {"model.activation": Holding([threading.Lock(), log], 1)}, "run")


@pytest.mark.parametrize("name", ["mylab:Mine", "mine.py:Mine", "mylab.scheme:Mine"])
def test_an_edit_to_a_file_that_a_plug_in_imports_is_another_experiment(tiny, mylab, name):
    mylab(1.0)
    for rounds in (2, 4):
        restart()
        otaflsim.run(tiny(rounds=rounds, link__scheme=name), "run")
    otaflsim.sweep(tiny(rounds=2, link__scheme=name, sweep__seed=[0]), "sweep")
    mylab(3.0)
    restart()
    with pytest.raises(InputError, match=r"link\.scheme module mylab\.numbers"):
        otaflsim.run(tiny(link__scheme=name), "run")
    with pytest.raises(InputError, match=r"link\.scheme module mylab\.numbers"):
        otaflsim.sweep(tiny(rounds=2, link__scheme=name, sweep__seed=[0, 1]), "sweep")


def test_an_edit_that_python_has_not_loaded_is_not_recorded_as_run(tiny, mylab):
    config = tiny(rounds=1, link__scheme="mylab:Mine")
    mylab(1.0)
    otaflsim.run(config, "first")
    mylab(3.0)
    with pytest.raises(InputError, match=r"numbers\.py was edited .* restart"):
        otaflsim.run(config, "second")
    restart()
    assert otaflsim.run(config, "second").status == "done"


def notebook(gain=1, rounds=2, power=1, taps=1):
    """A scheme typed into a notebook, which reads some of the notebook's variables."""
    cells = f"""
        from otaflsim.links import Plan, Scheme
        SETTINGS, LOG = dict(gain={gain}, rounds={rounds}), []

        import numpy as np
        TAPS = np.full(2, {taps})

        def share(count):
            return TAPS.mean() / count ** {power}

        class Typed(Scheme):
            def plan(self, csi):
                LOG.append(csi)
                return Plan(1.0, SETTINGS["gain"] * share(len(csi.response)))
    """
    variables = {"__name__": "__main__"}
    exec(textwrap.dedent(cells), variables)
    return variables["Typed"]


def test_a_notebook_class_counts_with_what_it_reads(tiny, monkeypatch):
    def run(**cells):
        monkeypatch.setattr(sys.modules["__main__"], "Typed", notebook(**cells), raising=False)
        return otaflsim.run(tiny(rounds=cells.get("rounds", 2), link__scheme="__main__:Typed"), "r")

    run()
    assert run(rounds=4).metrics["round"].max() == 4
    for edit in ({"gain": 2}, {"power": 2}, {"taps": 2}):
        with pytest.raises(InputError, match=r"link\.scheme content"):
            run(rounds=4, **edit)


@pytest.mark.parametrize(
    ("base", "member", "of_format_2", "of_format_3"),
    [
        ("schemes.cotaf:Cotaf", "_seen: int = 0", "205d52d1877981d1", "064b4742ad4ee82c"),
        ("schemes.votes:Obda", "mine: int = 1", "3926eed94b9222a2", "88223d2473b5eb8c"),
        ("digital:Digital", "mine: int = 1", "f9b0e04d97bf7826", "ddf73032db35071b"),
        ("ideal:Ideal", "mine: int = 1", "f06206b3f0441fc6", "bdc6b66ac0b11ab8"),
    ],
)
def test_a_script_s_class_has_the_content_that_folders_hold(base, member, of_format_2, of_format_3):
    module, name = base.split(":")
    source = f"from otaflsim.links.{module} import {name}\nclass Mine({name}):\n    {member}"
    exec(source, variables := {"__name__": "__main__"})
    config = otaflsim.Config.parse({"link": variables["Mine"](snr_db=3)})
    assert identify(config, {}, config.link, 1) == {"link.scheme content": f"code {of_format_3}"}
    assert classes.content(config.link) == f"code {of_format_2}"


def test_a_scheme_object_is_the_experiment_that_its_table_is(tiny, steps):
    def identity(folder):
        return json.loads(Path(folder, "manifest.json").read_text())["identity"]

    table, scheme = (
        {"scheme": "cotaf", "snr_db": 7, "threshold": 0.3},
        Cotaf(snr_db=7, threshold=0.3),
    )
    base = {key: value for key, value in tiny(rounds=1).items() if not key.startswith("link")}
    sent = pickle.loads(pickle.dumps([scheme, otaflsim.make_link(scheme)]))
    for link in (table, *sent):
        otaflsim.run(base | {"link": link}, "run")
    assert steps == [0]
    [point] = set(otaflsim.sweep(base | {"sweep.link": [scheme]}, "sweep")["point"])
    assert identity(f"sweep/points/{point}") == identity("run")
    with pytest.raises(InputError, match=r"link\.snr_db \(7\.0 there, 8\.0 here\)"):
        otaflsim.run(base | {"link": Cotaf(snr_db=8, threshold=0.3)}, "run")
    with pytest.raises(InputError, match=r"^link\.bandwidth_hz: .*greater than 0"):
        otaflsim.run(base | {"link": Cotaf(bandwidth_hz=-1)})


def test_a_scheme_that_a_user_s_object_holds_counts_with_its_link_keys(bare):
    config = bare | {"model.name": f"{__name__}:Net"}
    otaflsim.run(config | {"model.activation": Holding(Cotaf(snr_db=7))}, "run")
    with pytest.raises(InputError, match=r"model\.activation content"):
        otaflsim.run(config | {"model.activation": Holding(Cotaf(snr_db=8))}, "run")


class Tempered(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(6, 4))
        self.register_buffer("shift", attributes.pop("shift", torch.zeros(4)), persistent=False)
        vars(self).update({"heat": 1.0, "squash": torch.tanh, "gains": torch.ones(4)} | attributes)

    def forward(self, x):
        return self.squash(x @ self.weight + self.shift) * self.gains / self.heat


def test_a_model_counts_with_its_plain_attributes_buffers_and_hooks(bare, steps):
    otaflsim.run(bare, "out", model=Tempered())
    otaflsim.run(bare, "out", model=Tempered().eval())
    assert steps == [0, 1]
    hooked = Tempered()
    hooked.register_forward_hook(lambda layer, x, y: 2 * y)
    changes = {"heat": 2.0, "squash": torch.relu, "gains": -torch.ones(4), "shift": torch.ones(4)}
    for other in [hooked, *(Tempered(**{name: value}) for name, value in changes.items())]:
        with pytest.raises(InputError, match="model content"):
            otaflsim.run(bare, "out", model=other)


def test_none_survives_in_the_config_and_in_a_sweep(tiny):
    keys = {"name": "pfedhn", "width": 4, "local_steps": 3, "learning_rate": 1e3}
    config = tiny(rounds=1, algorithm=keys, link__scheme="ideal", dtype="float64")
    clipped = otaflsim.run(config).metrics["loss"].iloc[-1]
    config["algorithm.clip_norm"] = None
    unclipped = otaflsim.run(config, "run").metrics["loss"].iloc[-1]
    assert otaflsim.run("run/config.toml").metrics["loss"].iloc[-1] == unclipped != clipped
    otaflsim.sweep(config | {"sweep.cases": [{"label": "a", "link.privacy": None}]}, "sweep")
    assert otaflsim.sweep("sweep/config.toml", "sweep")["loss"].iloc[-1] == unclipped


@pytest.mark.parametrize(
    ("first", "second", "new_rounds"),
    [
        ({"sweep.rounds": [2]}, {"sweep.rounds": [2, 3]}, [0, 1, 2]),
        ({"sweep.rounds": [3]}, {"sweep.rounds": [2, 3]}, [0, 1]),
        ({"sweep.rounds": [1]}, {"sweep.rounds": [3, 2]}, [0, 1, 1, 2]),
        ({"sweep.rounds": [2, 3]}, {"sweep.rounds": [3]}, []),
        ({"sweep.rounds": [1, 2]}, {"sweep.rounds": [2, 3]}, [1, 2]),
        ({"rounds": 1, "sweep.chunk_size": [2]}, {"rounds": 1, "sweep.chunk_size": [1, 2]}, [0]),
        ({"rounds": 1, "sweep.seed": [0]}, {"rounds": 1, "sweep.chunk_size": [1, 2]}, [0, 0]),
    ],
)
def test_a_changed_axis_keeps_the_finished_points(tiny, steps, first, second, new_rounds):
    config = {key: value for key, value in tiny().items() if key != "rounds"}
    otaflsim.sweep(config | first, "out")
    steps.clear()
    for _ in range(2):
        results = otaflsim.sweep(config | second, "out")
    assert steps == new_rounds
    fresh = otaflsim.sweep(config | second, "fresh")
    pd.testing.assert_frame_equal(
        *(r.drop(columns=["point", "train_seconds"]) for r in (results, fresh))
    )


@pytest.mark.parametrize(
    "table", ["privacy", "impairments.interference", "impairments", "downlink"]
)
def test_false_switches_a_table_off(tiny, cli, table):
    link = "privacy.clip_norm = 2\nimpairments.interference.alpha = 2\ndownlink.snr_db = 3"
    write_text(Path("c.toml"), f"[link]\n{link}\n")
    keys = [f"--set={key}={value}" for key, value in tiny(rounds=1).items()]
    assert cli("run", "c.toml", *keys, f"--set=link.{table}=false", "--out=r")[0] == 0
    link = otaflsim.Config.parse(tomllib.loads(Path("r/config.toml").read_text())).link
    assert (link.privacy is None) == (table == "privacy")
    assert (link.impairments.interference is None) == table.startswith("impairments")
    assert (link.downlink.snr_db is None) == (table == "downlink")


def test_a_case_can_switch_on_what_the_base_has_off():
    cases = [{"label": "off"}, {"label": "on", "link.privacy.clip_norm": 2}]
    config = {"rounds": 2, "updates.size": 8, "link.privacy": False, "sweep.cases": cases}
    assert otaflsim.sweep(config, "out")["privacy_cost"].notna().tolist() == [False, True]


def test_saves_thin_out_so_that_a_long_run_writes_each_row_a_bounded_number_of_times(
    tiny, monkeypatch
):
    written = []
    monkeypatch.setattr(Checkpoint, "save", lambda self, _: written.append(len(self.history.rows)))
    monkeypatch.setattr(
        "otaflsim.experiments.store.folder.write_text",
        lambda path, _: path.touch() if path.suffix == ".csv" else None,
    )
    monkeypatch.setattr(Trainer, "step", lambda _, now: Step(replace(now, round=now.round + 1), {}))
    monkeypatch.setattr(Trainer, "evaluate", lambda *_: {"accuracy": 0.5})
    otaflsim.run(tiny(rounds=2000, eval_every=1), "out")
    assert written[:30] == list(range(1, 31)) and written[-1] == 2001
    assert sum(written) < 40 * 2001


def test_the_history_is_not_in_the_capped_header():
    rows = [{"round": round, "accuracy": 1 / 3} for round in range(5000)]
    Checkpoint(RunState({"weights": torch.ones(1)}, 5000), History(5000, rows)).save(Path("c"))
    assert int.from_bytes(Path("c").read_bytes()[:8], "little") < 1000
    assert Checkpoint.load(Path("c"), torch.device("cpu")).history.rows == rows
