"""`otaflsim.load`, against the run that wrote the folder and against plain torch."""

import copy
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import otaflsim
from otaflsim import InputError, SimulationWarning
from otaflsim.learning.algorithms import ALGORITHMS

pytestmark = pytest.mark.usefixtures("seeded_torch")
NAMES = np.array(["am", "fm", "qam"])


@pytest.fixture
def raw(tmp_path):
    """Inputs far from mean 0 and variance 1, and classes by name."""
    rng = np.random.default_rng(0)
    y = np.arange(120) % 3
    x = (100 + [1, 10, 0.1, 30] * (rng.normal(size=(120, 4)) + 3 * np.eye(3, 4)[y])).astype("f4")
    arrays = {
        "x_train": x[:90],
        "y_train": NAMES[y[:90]],
        "x_test": x[90:],
        "y_test": NAMES[y[90:]],
    }
    np.savez(tmp_path / "raw.npz", **arrays)
    data = {"path": tmp_path / "raw.npz", "clients": 3, "partition": "iid"}
    config = {"data": data, "model": {"name": "mlp", "hidden": [6]}, "rounds": 20, "device": "cpu"}
    scaled = torch.from_numpy((x - x[:90].mean(0, "f8")) / x[:90].std(0, "f8")).float()
    return config | {"algorithm": {"alpha": 0.2, "beta": 0.3}}, x, y, scaled


def test_a_run_predicts_and_personalises_from_raw_inputs_without_its_data(raw, tmp_path):
    config, x, y, scaled = raw
    result = otaflsim.run(config, tmp_path / "run")
    (tmp_path / "raw.npz").unlink()
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    run = otaflsim.load(tmp_path / "run")
    assert run.class_names == tuple(NAMES) and run.status == "done"
    assert run.config.algorithm.alpha == 0.2
    pd.testing.assert_frame_equal(run.metrics, result.metrics)
    torch.testing.assert_close(run.predict(x), result.model(scaled), atol=2e-3, rtol=0)
    assert (run.predict(x[90:]).argmax(1).numpy() == y[90:]).mean() > 0.8

    expected = copy.deepcopy(result.model)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.2)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(expected(scaled[:2]), torch.tensor([2, 1])).backward()
        optimizer.step()
    own = run.personalise(x[:2], ["qam", "fm"], adapt_steps=3)
    torch.testing.assert_close(own(x), expected(scaled), atol=2e-3, rtol=0)
    assert list(own.parameters()) and before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize("name", sorted(ALGORITHMS.builtin.keys() - {"pfedhn"}))
def test_personalise_is_what_the_run_scored_on_a_new_client(make_clients, suited, tmp_path, name):
    clients = make_clients(lambda x, _: x[:, :3].argmax(1), count=6)
    config, model = suited(name)
    config |= {"rounds": 2, "data.new_clients": 1, "dtype": "float64"}
    last = otaflsim.run(config, tmp_path, model, clients).metrics.iloc[-1]
    x, y, x_test, y_test = clients[-1]
    outputs = otaflsim.load(tmp_path, model=model).personalise(x, y)(x_test)
    assert (outputs.argmax(1) == y_test).double().mean() == pytest.approx(last.accuracy_new)
    logits = outputs.log() if name in ("pfedgp", "knn-per", "fedem") else outputs
    assert nn.functional.cross_entropy(logits, y_test).item() == pytest.approx(last.test_loss_new)


def test_the_loaded_model_is_that_of_the_selected_round(raw, tmp_path):
    config = raw[0] | {"data.validation_fraction": 0.2, "eval_every": 1}
    result = otaflsim.run(config, tmp_path / "run")
    assert result.metrics.accuracy_validation.idxmax() < 20
    found = otaflsim.load(tmp_path / "run").model
    torch.testing.assert_close(found.state_dict(), result.model.state_dict(), rtol=0, atol=0)


def test_bad_samples_and_keys_are_named(raw, tmp_path):
    config, x, *_ = raw
    otaflsim.run(config | {"rounds": 1}, tmp_path / "run")
    run = otaflsim.load(tmp_path / "run")
    for call, cause in [
        (lambda: run.predict(x[0]), "x: "),
        (lambda: run.predict(x[:, :3]), r"x: has shape \[120, 3\]"),
        (lambda: run.predict(x * np.nan), "finite"),
        (lambda: run.personalise(x[:2], ["am", "psk"]), "y: .*psk"),
        (lambda: run.personalise(x[:2], ["am"]), "1 targets for 2 inputs"),
        (lambda: run.personalise(x[:1], ["am"], adapt_step=2), "did you mean 'adapt_steps'"),
        (lambda: run.personalise(x[:1], ["am"], alpha=1e30, adapt_steps=3), "smaller step"),
        (lambda: otaflsim.load(tmp_path / "run", model=nn.Linear(4, 3)), "remove the argument"),
        (lambda: otaflsim.load(tmp_path / "nothing"), "holds no training run"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    with pytest.raises(InputError, match="beta: no effect"):
        run.personalise(x[:1], ["am"], beta=1.0)
    ample, plain = (run.personalise(x[:1], ["am"], **keys) for keys in ({"adapt_samples": 5}, {}))
    assert ample(x).equal(plain(x))


def test_inputs_in_other_units_are_refused_or_warned_of(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(40, 6, 6))
    np.savez(tmp_path / "images.npz", x=x, y=np.arange(40) % 2)
    data = {"path": tmp_path / "images.npz", "clients": 2, "partition": "iid"}
    otaflsim.run({"data": data, "model": "mlp", "rounds": 1}, tmp_path / "run")
    run = otaflsim.load(tmp_path / "run")
    with warnings.catch_warnings(action="error"):
        run.predict(x), run.predict(0 * x)
    with pytest.warns(SimulationWarning, match=r"units.*stored"):
        run.predict(x * 255)
    with pytest.raises(InputError, match="from 0 to 255"):
        run.predict(x / 255)


def test_a_model_with_a_private_head_does_not_predict_alone(raw, tmp_path):
    otaflsim.run(raw[0] | {"algorithm": "fedper", "rounds": 1}, tmp_path / "run")
    with pytest.raises(InputError, match="use personalise"):
        otaflsim.load(tmp_path / "run").predict(raw[1])


@pytest.mark.parametrize("x_key", [None, ["c", "a", "d", "b"]])
def test_the_columns_of_a_dataframe_are_found_by_name(raw, tmp_path, x_key):
    config, x, y, _ = raw
    frame = pd.DataFrame(x.astype("f8"), columns=list("abcd")).assign(label=NAMES[y])
    frame.to_csv(tmp_path / "raw.csv", index=False)
    data = config["data"] | {"path": tmp_path / "raw.csv"} | ({"x_key": x_key} if x_key else {})
    otaflsim.run(config | {"data": data}, tmp_path / "run")
    run, in_order = otaflsim.load(tmp_path / "run"), frame[x_key or list("abcd")].to_numpy()
    expected, own = run.predict(in_order), run.personalise(in_order, NAMES[y])(in_order)
    assert (expected.argmax(1).numpy() == y).mean() > 0.8
    for given in (frame[list("dcba")], frame, pd.DataFrame(in_order)):
        torch.testing.assert_close(run.predict(given), expected)
        torch.testing.assert_close(run.personalise(given, frame.label)(given), own)
    with pytest.raises(InputError, match="no column 'b'"):
        run.predict(frame[list("abcd")].rename(columns={"b": "e"}))


@pytest.mark.parametrize("name", ["metavers", "pfedgp"])
def test_embeddings_do_not_pass_for_class_scores(raw, tmp_path, name):
    config, x, *_ = raw
    otaflsim.run(config | {"algorithm": name, "rounds": 1}, tmp_path / "run")
    run = otaflsim.load(tmp_path / "run")
    with pytest.raises(InputError, match=r"no class scores.*personalise"):
        run.predict(x)
    assert run.embed(x).shape == (120, 6)


def test_a_given_model_must_be_the_runs(make_clients, exact, tmp_path):
    def build(width=5):
        net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
        net[0].requires_grad_(False)
        return net

    net, clients = build(), make_clients()
    trained = otaflsim.run(exact(), tmp_path, net, clients).model.eval()
    nn.init.zeros_(net[2].weight)
    found = otaflsim.load(tmp_path, model=net).predict(clients[0][2])
    torch.testing.assert_close(found, trained(clients[0][2]))
    for other, cause in [(None, "as model="), (build(6), "same network"), (build(), "not trained")]:
        with pytest.raises(InputError, match=cause):
            otaflsim.load(tmp_path, model=other)


def test_other_layers_around_the_same_weights_are_named(make_clients, exact, tmp_path):
    def build(activation):
        return nn.Sequential(nn.Linear(4, 5), activation, nn.Linear(5, 3))

    trained = otaflsim.run(exact(), tmp_path, build(nn.LeakyReLU(0.1)), make_clients()).model
    with warnings.catch_warnings(action="error"):
        otaflsim.load(tmp_path, model=trained.eval())
    for other in (nn.Tanh(), nn.LeakyReLU(0.5)):
        with pytest.raises(InputError, match=r"layer 1 is .* was LeakyReLU\(.*0\.1"):
            otaflsim.load(tmp_path, model=build(other))
        assert type(otaflsim.load(tmp_path, model=build(other), strict=False).model[1]) is type(
            other
        )


PLUG_IN = """
from pathlib import Path
import torch
from otaflsim.learning.models import Model
from otaflsim.links import Plan, Scheme
Path(__file__).with_name("ran").touch()

class Line(Model):
    def build(self, shape, classes):
        return torch.nn.Linear(shape[0], classes)

class Mean(Scheme):
    def plan(self, csi):
        return Plan(csi.response[:, 0].sgn().conj(), 1 / len(csi.response))
"""


def test_a_plug_in_is_imported_only_when_asked_for(raw, tmp_path):
    file, sign = tmp_path / "mine.py", tmp_path / "ran"
    file.write_text(PLUG_IN)
    otaflsim.run(raw[0] | {"model": f"{file}:Line", "rounds": 1}, tmp_path / "model")
    otaflsim.run(raw[0] | {"link.scheme": f"{file}:Mean", "rounds": 1}, tmp_path / "link")
    sign.unlink()
    for name in [name for name in sys.modules if name.startswith("otaflsim_plugin")]:
        if sys.modules[name].__file__ == str(file):
            del sys.modules[name]
    with pytest.raises(InputError, match="plug_ins=True"):
        otaflsim.load(tmp_path / "model")
    linked = otaflsim.load(tmp_path / "link")
    assert linked.predict(raw[1]).shape == (120, 3)
    with pytest.raises(InputError, match="plug_ins=True"):
        _ = linked.config
    assert not sign.exists()
    assert isinstance(otaflsim.load(tmp_path / "model", plug_ins=True).model, nn.Linear)
    assert sign.exists()
    file.write_text(PLUG_IN + "# edited")
    with pytest.raises(InputError, match=r"model\.name: .* has changed"):
        otaflsim.load(tmp_path / "model", plug_ins=True)
    assert otaflsim.load(tmp_path / "model", plug_ins=True, strict=False).status == "done"


def test_a_sweep_points_to_its_runs(raw, tmp_path):
    rows = otaflsim.sweep(raw[0] | {"rounds": 1, "sweep.seed": [0, 1]}, tmp_path / "s")
    with pytest.raises(InputError, match="points/"):
        otaflsim.load(tmp_path / "s")
    assert otaflsim.load(tmp_path / "s" / "points" / rows.point.iloc[-1]).config.seed == 1


@pytest.mark.filterwarnings("ignore:.*begun with other versions", "ignore:.*status is running")
def test_a_folder_of_format_1_loads_given_its_data(tmp_path, raw):
    old = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")
    (data,) = old.glob("*.npz")
    arrays = dict(np.load(data))
    x = next(array for array in arrays.values() if array.ndim == 2)
    at_home = otaflsim.load(old / "run")
    labels = list(at_home.class_names[:2])
    moved = data.rename(tmp_path / "moved.npz")
    with pytest.raises(InputError, match="data= says where"):
        otaflsim.load(old / "run")
    with pytest.raises(InputError, match=r"data: .*not the samples"):
        otaflsim.load(old / "run", data=tmp_path / "raw.npz")

    found = otaflsim.load(old / "run", data=moved).personalise(x[:2], labels)(x)
    assert found.equal(at_home.personalise(x[:2], labels)(x))
