"""Nothing that a model is scored on may reach its training set."""

import numpy as np
import pytest
import torch
from PIL import Image

import otaflsim
from otaflsim.core.keys import Key

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(240, 3)).astype("float32"), np.arange(240) % 3
SUBJECT = np.arange(240) // 12
RAW = {"scaling": "none", "clients": 2, "partition": "iid"}
NATURAL = {"scaling": "none", "partition": "natural"}


def ids(part):
    """The first input of each sample, which tells the samples of X apart."""
    return torch.cat([client.x.flatten(1)[:, 0] for client in part]).tolist()


def sides(dealt):
    return [ids(part) for part in (dealt.train, dealt.test, dealt.validation) if part]


def are_disjoint(parts):
    return sum(len(set(part)) for part in parts) == len(set().union(*parts))


def subjects(part):
    return SUBJECT[np.isin(X[:, 0], part)].tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("table", [RAW, NATURAL, RAW | {"classes": False}])
def test_copies_stay_on_one_side_of_both_splits(federation, npz, table, seed):
    rows = np.random.default_rng(seed).integers(240, size=900)
    y = np.where(np.arange(900) % 50, Y[rows], 0)  # some copies disagree on their label
    path = npz(x=X[rows], y=y, client=np.arange(900) % 4)
    table = table | {"seed": seed, "validation_fraction": 0.25}
    parts = sides(federation(path, **table))
    assert are_disjoint(parts) and sum(map(len, parts)) == 900
    assert [len(part) for part in parts] == pytest.approx([540, 180, 180], abs=15)
    assert not are_disjoint(sides(federation(path, **table, allow_copies=True)))


@pytest.mark.parametrize(("x", "table"), [(X, {}), (X[SUBJECT], {"allow_copies": True})])
def test_independent_samples_are_held_out_by_their_rank_in_the_seed_s_draw(
    federation, npz, x, table
):
    draws = Key(5).child("split").child("test").numpy().random(240)
    held = [np.flatnonzero(label == Y)[np.argsort(draws[label == Y])[:16]] for label in range(3)]
    dealt = federation(npz(x=x, y=Y), seed=5, **RAW, **table)
    assert sorted(ids(dealt.test)) == sorted(x[np.concatenate(held), 0])


def test_a_mass_of_blank_samples_does_not_change_the_test_share(federation, refusal, npz):
    path = npz(x=np.r_[X, np.zeros((240, 3)) * RNG.choice([-1, 1], (240, 3))], y=np.r_[Y, 0 * Y])
    assert "data.allow_copies" in refusal(path, **RAW)
    for seed in range(5):
        test = ids(federation(path, seed=seed, allow_copies=False, **RAW).test)
        assert len(test) == 96 and 0 not in test


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stored_copies_are_left_out_of_the_score(federation, npz, dtype):
    x = X + RNG.normal(size=X.shape) * 1e-10
    path = npz(x=x[:200], y=Y[:200], x_test=x[170:].astype(dtype), y_test=Y[170:])
    dealt = federation(path, validation_fraction=0.5, **RAW)
    assert sorted(ids(dealt.test)) == sorted(x[200:, 0].astype("float32"))
    assert "30 samples are left out" in dealt.describe()
    kept = federation(path, allow_copies=True, **RAW)
    assert len(ids(kept.test)) == 70 and kept.checksum == dealt.checksum


def test_a_test_set_of_copies_is_refused(refusal, npz):
    path = npz(x=X, y=Y, x_test=X[:9], y_test=Y[:9])
    assert "copy of a training sample" in refusal(path, **RAW)
    path = npz(x=X[1:], y=Y[1:], x_test=X[:9], y_test=Y[:9])
    assert "left out as copies" in refusal(path, **RAW)
    assert "allow_copies" in refusal(npz(x=Y, y=Y), **RAW)


BITS = RNG.integers(2, size=(600, 3))
WHOLE = RNG.integers(400, size=(600, 1))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (BITS, BITS.sum(1) % 2),
        (RNG.random((600, 30)) < 0.05, 1 * (np.arange(600) % 40 == 0)),
        (WHOLE / 10, WHOLE[:, 0] % 2),
        (X[WHOLE[:, 0] % 20], WHOLE[:, 0] % 2),
        (X[WHOLE[:, 0] % 240], BITS[:, 0]),
    ],
    ids=["parity", "sparse", "on a grid", "a code book", "labels disagree"],
)
def test_inputs_that_may_repeat_by_nature_need_the_user_s_word(federation, refusal, npz, x, y):
    drawn, given = npz(x=x, y=y), npz(x=x[:480], y=y[:480], x_test=x[480:], y_test=y[480:])
    for path in (drawn, given):
        message = refusal(path, **RAW)
        assert all(word in message for word in ("data.allow_copies", "true", "false"))
        assert len(ids(federation(path, allow_copies=True, **RAW).test)) == pytest.approx(
            120, abs=1
        )
    dealt = federation(drawn, allow_copies=False, **RAW)
    parts = (dealt.train, dealt.test)
    assert are_disjoint([[tuple(row) for own in part for row in own.x.tolist()] for part in parts])


@pytest.mark.parametrize("x", [X, X[:, :1], np.c_[X[:, 0], Y], RNG.integers(2, size=(240, 64))])
@pytest.mark.parametrize("rows", [np.arange(480) // 2, np.r_[:240, np.tile(np.r_[:90:3], 20)]])
def test_rich_samples_that_were_duplicated_stay_apart_unasked(federation, npz, x, rows):
    dealt = federation(npz(x=x[rows], y=Y[rows]), **RAW)
    parts = (dealt.train, dealt.test)
    assert are_disjoint([[tuple(row) for own in part for row in own.x.tolist()] for part in parts])


def test_a_share_that_copies_move_far_is_refused(refusal, npz):
    rows = np.r_[:30, np.tile([0, 1, 2], 200)]
    message = refusal(npz(x=X[rows], y=Y[rows]), allow_copies=False, **RAW)
    assert "data.test_fraction: 3.8%" in message


def test_a_client_with_only_copies_to_test_on_does_not_train_on_them(federation, npz):
    test = [0, 1, 200, 202]
    arrays = {"x": X[:200], "y": Y[:200], "client": np.arange(200) % 2}
    path = npz(**arrays, x_test=X[test], y_test=Y[test], client_test=[0, 1, 0, 0])
    train, scored = sides(federation(path, **NATURAL))
    assert sorted(scored) == sorted(X[test[1:], 0]) and are_disjoint([train, scored])
    assert len(train) == 199


def test_a_validation_folder_shares_no_image_with_the_others(federation, tmp_path):
    shades = {"train": [1, 2, 3, 4], "test": [4, 5, 6], "val": [1, 6, 7]}
    for part, own in shades.items():
        for label, shade in ((label, shade) for label in range(2) for shade in own):
            (folder := tmp_path / "set" / part / str(label)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (5, 5), 10 * label + shade).save(folder / f"{shade}.png")
    _, test, validation = sides(federation(tmp_path / "set", **RAW | {"clients": 1}))
    assert (sorted(test), sorted(validation)) == ([5, 6, 15, 16], [7, 17])


def test_a_named_data_set_keeps_its_official_test_set(federation, npz):
    x, y = RNG.integers(256, size=(40, 32, 32, 3), dtype="uint8"), np.arange(40) % 10
    path = npz(x_train=x, y_train=y, x_test=x[:20], y_test=y[:20])
    assert len(ids(federation(path, name="cifar10", **RAW).test)) == 20


def test_novel_classes_hold_each_sample_once(federation, npz):
    y = np.arange(240) % 20
    dealt = federation(npz(x=X, y=y, x_test=X, y_test=y), novel_classes=True, **RAW)
    assert sorted(ids([dealt.novel_test])) == sorted(X[(y >= 13) & (y < 17), 0])


@pytest.mark.parametrize("kind", ["a.npz", "v5.mat", "v73.mat", "csv"])
def test_groups_stay_on_one_side_of_both_splits(federation, stored, tmp_path, kind):
    if kind == "csv":
        path, table = tmp_path / "a.csv", np.c_[SUBJECT, X, Y]
        np.savetxt(path, table, delimiter=",", header="Subject,a,b,c,y", comments="")
    else:
        path = stored(kind, x=X, y=Y, subject=np.char.add("s", SUBJECT.astype(str)))
    tested = set()
    for seed in range(4):
        dealt = federation(path, seed=seed, group_key="subject", validation_fraction=0.25, **RAW)
        parts = [subjects(part) for part in sides(dealt)]
        assert are_disjoint(parts) and list(map(len, parts)) == [144, 48, 48]
        assert dealt.train[0].x.shape[1:] == (3,)
        tested |= set(parts[1])
    assert len(tested) > 8


@pytest.mark.parametrize(
    ("y", "table", "size"),
    [
        (SUBJECT % 2, RAW, 48),
        (SUBJECT / 7, RAW | {"classes": False}, 48),
        (Y, NATURAL, 48),
        (Y, RAW | {"test_fraction": 0.01}, 12),
        (Y, RAW | {"test_fraction": 0.99}, 228),
    ],
)
def test_whole_groups_give_the_share_asked_for(federation, npz, y, table, size):
    path = npz(x=X, y=y, subject=SUBJECT, client=SUBJECT % 4)
    parts = [subjects(part) for part in sides(federation(path, group_key="subject", **table))]
    assert are_disjoint(parts) and len(parts[1]) == size


def test_groups_that_share_a_sample_stay_together(federation, npz):
    path = npz(x=np.r_[X, X[::24]], y=np.r_[Y, Y[::24]], subject=np.r_[SUBJECT, SUBJECT[12::24]])
    for seed in range(4):
        parts = sides(federation(path, seed=seed, group_key="subject", **RAW))
        assert are_disjoint([[subject // 2 for subject in subjects(part)] for part in parts])


def test_groups_in_matlab_s_cells(federation, stored):
    cells = {name: np.split(own, 2) for name, own in {"X": X, "Y": Y, "day": SUBJECT}.items()}
    parts = sides(federation(stored("v5.mat", **cells), group_key="day", **NATURAL))
    assert are_disjoint([subjects(part) for part in parts]) and len(parts[1]) == 48


def test_groups_that_cannot_act_are_refused(refusal, npz):
    path = npz(x=X, y=Y, client=SUBJECT, site=0 * Y)
    assert "data.group_key: no test sample can" in refusal(path, group_key="site", **RAW)
    assert "data.new_clients" in refusal(path, group_key="client", **NATURAL)
    assert "data.group_key" in refusal(path, group_key="subject", **RAW)
    assert "data.group_key" in refusal(path, group_key="site", novel_classes=True)
    path = npz(x=X, y=Y, subject=SUBJECT, x_test=-X, y_test=Y)
    assert "no split is drawn" in refusal(path, group_key="subject", **RAW)


ROWS = np.arange(240)


@pytest.mark.parametrize(
    "column",
    [
        RNG.permutation(1000)[:240],
        1.7e9 + ROWS / 50 + RNG.normal(0, 1e-3, 240),
        ROWS % 120,
        np.r_[0, ROWS[:-1]],
        RNG.exponential(size=240).cumsum(),
        -(ROWS // 10),
    ],
    ids=["shuffled with gaps", "a clock", "restarting", "one repeated", "irregular", "coarse"],
)
def test_a_row_s_place_is_an_input_only_if_listed(source, refusal, tmp_path, column):
    path, table = tmp_path / "a.csv", np.c_[X[:, 0], column, ROWS // 60 % 2]
    np.savetxt(path, table, delimiter=",", header="a,t,y", comments="")
    assert "column 't' looks like a row number" in refusal(path)
    assert np.array_equal(source(path, x_key=["a", "t"]).x, table[:, :2])


@pytest.mark.parametrize("kind", ["a.npz", "v5.mat"])
@pytest.mark.parametrize("column", [ROWS, -np.sort(X[:, 1]), ROWS // 10])
def test_a_sorted_feature_of_an_array_needs_the_user_s_word(source, refusal, stored, kind, column):
    x = np.c_[X[:, 0], column]
    path = stored(kind, x=x, y=ROWS // 80)
    assert "feature 1 (from 0) of x is sorted" in refusal(path)
    assert np.array_equal(source(path, allow_sorted_inputs=True).x, x)
    assert np.array_equal(source(stored(kind, x=x, y=Y)).x, x)


@pytest.mark.parametrize(
    ("x", "classes"),
    [(np.c_[X[:, 0], ROWS % 20 * 2], True), (np.c_[X[:, 0], ROWS % 80], True), (ROWS + 1, False)],
    ids=["many sweeps in a class", "one sweep in a class", "a lone input"],
)
def test_a_swept_input_is_no_row_number(source, tmp_path, x, classes):
    table = np.c_[x, ROWS // 80]
    np.savetxt(tmp_path / "a.csv", table, delimiter=",")
    assert np.array_equal(source(tmp_path / "a.csv", classes, y_key=-1).x, table[:, :-1])


def test_an_autoencoder_has_its_inputs_as_targets(federation, refusal, npz, tmp_path):
    np.savetxt(tmp_path / "a.csv", X, delimiter=",", header="a,b,c", comments="")
    for path, keys, tests in [
        (npz(iq=X), {"x_key": "iq", "y_key": "iq"}, 48),
        (npz(x=X[:200], y=Y[:200], x_test=X[200:], y_test=Y[200:]), {"y_key": "x"}, 40),
        (tmp_path / "a.csv", {"x_key": list("abc"), "y_key": list("abc")}, 48),
    ]:
        dealt = federation(path, classes=False, **RAW, **keys)
        assert len(ids(dealt.test)) == pytest.approx(tests, abs=2)
        assert all(torch.equal(own.x, own.y.float()) for own in dealt.train + dealt.test)
    assert "two roles" in refusal(npz(x=Y), y_key="x")
    assert "two roles" in refusal(tmp_path / "a.csv", classes=False, x_key=["a", "b"], y_key="a")


def test_a_linear_autoencoder_learns_the_identity(npz):
    data = {"path": npz(x=X), "x_key": "x", "y_key": "x", "clients": 2, "partition": "iid"}
    config = {"rounds": 30, "objective": "regression", "model": {"name": "mlp", "hidden": []}}
    config |= {"algorithm": {"name": "fedavg", "learning_rate": 0.3}, "link": {"scheme": "ideal"}}
    assert otaflsim.run(config | {"data": data}).metrics["test_nmse"].iloc[-1] < 1e-3
