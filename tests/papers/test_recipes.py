from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from otaflsim.core.defaults import changed_keys
from otaflsim.experiments.sweeps.grids import without_tune
from otaflsim.experiments.sweeps.points import expand
from otaflsim.papers import RECIPES
from otaflsim.papers.cells import Cells
from otaflsim.papers.comparison import Comparison
from otaflsim.papers.request import Request

SMALLER = {
    "fading": ["sweep.link.channel.mu_h=[1,2]", "sweep.link.channel.sigma_h=[0,1]"],
    "metavers-snr": ["sweep.link.snr_db=[0,10]"],
    "novel": ["novel.clients=2"],
    "table7": ["clients_per_round=2"],
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    rng = np.random.default_rng(0)
    y = np.arange(600) % 10
    x = rng.standard_normal((10, 16, 16))[y] + rng.standard_normal((600, 16, 16))
    path = tmp_path_factory.mktemp("data") / "images.npz"
    np.savez(path, x=x, y=y)
    return path


@pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")
@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith(("fomaml", "meta"))])
def test_every_point_of_every_recipe_is_valid(name, quick, tmp_path):
    recipe = RECIPES[name]
    request = Request(tmp_path, quick, data=[] if quick else ["miniimagenet=copy"])
    if isinstance(recipe, Cells):
        cells = recipe.chosen(request)
        flat = {"sweep.cases": [{"label": label, **cell.config} for label, cell in cells.items()]}
        assert all(len(recipe.published[row]) == len(recipe.columns) for row in recipe.published)
        assert recipe.published.keys() <= recipe.rows.keys()
    elif isinstance(recipe, Comparison):
        _, settings = recipe.settings(request)
        # Tuning reads the data, which only a trial run has here.
        cases = {str(s): s.config if quick else without_tune(s.config) for s in settings}
        flat = {"sweep.cases": [{"label": label, **case} for label, case in cases.items()]}
    else:
        flat = request.adapt(recipe.config, recipe.quick)
    for config in (point.config for point in expand(flat)):
        assert (config.data.name == "mnist5k") == quick
        classes = range(config.data.classes_per_client or 10)
        task = SimpleNamespace(train=[SimpleNamespace(classes=classes)])
        idle = config.algorithm.ineffective_keys(task, config.rounds)
        assert not idle.keys() & set(changed_keys(config.algorithm))
        assert config.algorithm.sends_over_link or changed_keys(config.link) == ["scheme"]


@pytest.mark.filterwarnings("ignore::otaflsim.SimulationWarning")  # one round is too few for some
@pytest.mark.parametrize(
    "name",
    ["fig2", "fig4", "fading", "metavers-snr", "embedding", "novel", "table7"],
)
def test_a_recipe_writes_its_files_with_their_numbers(cli, images, name, tmp_path):
    small = ["rounds=1", "data.clients=10", "sweep.seed=[0]"]
    small += SMALLER.get(name, [])
    rows = ["--row=metavers", "--row=fedbn"] if name == "table7" else []
    options = "--quick", *rows, "--data", images, *(f"--set={entry}" for entry in small)
    status, out, error = cli("reproduce", name, *options)
    assert status == 0, error
    written = [tmp_path / line[6:] for line in out.splitlines() if line.startswith("wrote ")]
    assert written
    assert all(len(pd.read_csv(path.with_suffix(".csv"))) for path in written)


def test_a_table_fills_up_cell_by_cell(cli, images, tmp_path):
    options = "table1", "--quick", "--data", images, "--set", "data.clients=5"
    assert cli("reproduce", *options, "--row", "metavers")[0] == 0
    _, out, _ = cli("reproduce", *options, "--row", "triplet*", "--column", "cifar10/100")
    cells = pd.read_csv(tmp_path / "runs/papers/metavers-table1-quick.csv").dropna(subset="value")
    assert cells[["row", "column", "published"]].to_numpy().tolist() == [
        ["Triplet loss only", "CIFAR-10/100", 89.7],
        ["MetaVers", "CIFAR-10/50", 90.8],
    ]
    assert "|  | CIFAR-10/50 | CIFAR-10/100 |\n" in out and out.count("| – (") == 2
    assert "not comparable" in out


def test_a_damaged_ledger_is_refused_before_any_training(cli, images, tmp_path):
    ledger = tmp_path / "runs/papers/metavers-table1-quick.csv"
    ledger.parent.mkdir(parents=True)
    ledger.write_text(
        "row,column,seed,status,value,rounds,note,published\nMetaVars,CIFAR-10/50,0,done,9,4,,\n"
    )
    status, _, error = cli("reproduce", "table1", "--quick", "--data", images)
    assert (status, list(ledger.parent.iterdir())) == (2, [ledger])
    assert "no row 'MetaVars'" in error


def test_tuned_settings_follow_the_rounds_and_yield_to_the_user(tmp_path):
    def config(row, **changes):
        request = Request(tmp_path, changes=changes, rows=[row], columns=["CIFAR-10/100"])
        return next(iter(RECIPES["metavers-table1"].chosen(request).values())).config

    assert config("LG-FedAvg", rounds=100)["algorithm.pretraining_rounds"] == 80
    assert (config("pFedHN")["rounds"], config("pFedHN", rounds=7)["rounds"]) == (5000, 7)
    assert config("FedRep", **{"algorithm.local_steps": 3})["algorithm.local_steps"] == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fig9"], "unknown recipe"),
        (["fig2", "--row", "a"], "has none"),
        (["table1", "--column", "svhn"], "matches nothing"),
        (["table1", "--data", "one.npz"], "NAME=PATH"),
        (["table3", "--set", "algorithm.gamma=0.5"], "defines the row"),
        (["fig5", "--set", "algorithm.alpha=0.5"], "the sweep sets it"),
        (["theorem1", "--set", "rounds=3"], "fixed problem"),
    ],
)
def test_bad_requests_are_refused(cli, arguments, cause):
    status, _, error = cli("reproduce", *arguments)
    assert status == 2
    assert cause in error


def test_a_metavers_cell_is_the_pooled_accuracy_at_the_best_validation_round(tmp_path):
    changes = {"data.clients": 7, "eval_every": 2, "data.scaling": "none"}
    request = Request(tmp_path, True, changes, rows=["MetaVers"], columns=["CIFAR-10/50"])
    RECIPES["metavers-table6"].make(request)
    rows = pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    best = rows.loc[rows.accuracy_validation.idxmax()]
    (cell,) = pd.read_csv(next(tmp_path.glob("metavers-table6*.csv"))).value.dropna()
    assert cell == pytest.approx(100 * best.accuracy_pooled)
    assert cell != pytest.approx(100 * best.accuracy)
