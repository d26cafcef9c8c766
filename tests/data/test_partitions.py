import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.data import partitions


@pytest.fixture(scope="module")
def numbered(npz):
    """A file with the given class sizes, in which each sample's one input is its own number."""

    def save(train, test):
        y_train, y_test = (np.repeat(np.arange(len(train)), sizes) for sizes in (train, test))
        x = np.arange(len(y_train) + len(y_test))
        x_train, x_test = np.split(x, [len(y_train)])
        return npz(x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)

    return save


def ids(*parts):
    return sorted(int(x) for part in parts for client in part for x in client.x)


def counts(part, classes):
    return np.stack([np.bincount(client.y, minlength=classes) for client in part], axis=1)


def assert_test_follows_training(dealt):
    train, test = counts(dealt.train, dealt.classes), counts(dealt.test, dealt.classes)
    assert train.sum(0).min() >= 1 and test.sum(0).min() >= 1
    assert not test[train == 0].any()
    return test - train * (test.sum(1) / train.sum(1))[:, None]


@settings(max_examples=80)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 200), st.integers(1, 50)), min_size=2, max_size=8),
    clients=st.integers(1, 40),
    table=st.one_of(
        st.sampled_from([1e-6, 0.01, 0.1, 1.0, 1e9]).map(lambda a: {"concentration": a}),
        st.just({"partition": "iid"}),
        st.integers(1, 3).map(lambda n: {"partition": "shards", "shards_per_client": n}),
    ),
    seed=st.integers(0, 99),
)
def test_disjoint_and_complete_or_refused(federation, numbered, sizes, clients, table, seed):
    train, test = np.array(sizes).T
    try:
        dealt = federation(numbered(train, test), seed, clients=clients, scaling="none", **table)
    except InputError as error:
        assert str(error).startswith(("data.clients", "data.shards_per_client"))
        assert 3 * clients > min(train.min(), test.min())
        return
    assert len(dealt.train) == len(dealt.test) == clients
    assert ids(dealt.train) == list(range(train.sum()))
    assert ids(dealt.test) == list(range(train.sum(), train.sum() + test.sum()))
    labels = np.r_[np.repeat(range(len(train)), train), np.repeat(range(len(test)), test)]
    for client in dealt.train + dealt.test:
        assert client.y.tolist() == labels[client.x[:, 0].long().numpy()].tolist()
    assert_test_follows_training(dealt)


@pytest.mark.parametrize("concentration", [0.1, 1, 10])
def test_dirichlet_shares_have_the_beta_marginal(concentration):
    clients, size = 5, 10**12
    dealt = partitions.dirichlet(np.full(3000, size), Key(0).numpy(), clients, concentration)
    marginal = stats.beta(concentration, (clients - 1) * concentration)
    edges = marginal.ppf(np.linspace(0.2, 0.9, 8))
    observed = np.bincount(np.searchsorted(edges, dealt[:, 0] / size))
    assert stats.chisquare(observed, 300 * np.r_[2, [1] * 8]).pvalue > 1e-3


@given(st.integers(1, 300), st.sampled_from([1e-6, 0.01, 1.0]), st.integers(0, 99))
def test_dirichlet_meets_the_highest_possible_minimum(clients, concentration, seed):
    sizes = np.array([700, 0, 3, 297])
    dealt = partitions.dirichlet(sizes, Key(seed).numpy(), clients, concentration, 1000 // clients)
    assert dealt.min() >= 0 and dealt.sum(1).tolist() == sizes.tolist()
    assert dealt.sum(0).min() >= 1000 // clients


def test_topping_up_keeps_clients_skewed():
    dealt = partitions.dirichlet(np.full(10, 5000), Key(0).numpy(), 500, 1e-4)
    assert dealt.sum(0).min() == 10
    assert (dealt.max(0) / dealt.sum(0)).mean() > 0.99
    # A client's favourite is any of the ten classes: 50 ± 6.7 clients each.
    assert np.abs(np.bincount(dealt.argmax(0)) - 50).max() < 4 * 6.7


def test_iid_clients_are_even_and_independent_of_the_labels():
    dealt = partitions.iid(np.array([3000, 1001, 500]), Key(0).numpy(), 20)
    assert np.ptp(dealt.sum(0)) == 1
    assert 1e-3 < stats.chi2_contingency(dealt).pvalue < 1 - 1e-3


@pytest.mark.parametrize(("classes", "each", "clients"), [(10, 2, 50), (20, 10, 50), (10, 4, 100)])
def test_classes_share_slots_and_proportions(federation, numbered, classes, each, clients):
    path = numbered([2000] * classes, [600] * classes)
    table = {"partition": "classes", "classes_per_client": each, "clients": clients}
    dealt = federation(path, scaling="none", **table)
    train, test = counts(dealt.train, classes), counts(dealt.test, classes)
    slots = clients * each // classes
    assert ((train > 0).sum(0) == each).all() and ((train > 0).sum(1) == slots).all()
    assert ((train > 0) == (test > 0)).all()
    assert np.abs(train / 2000 - test / 600).max() < 1 / 600
    assert (train.sum(1) > 2000 - slots).all()
    for row in train:
        assert 1.2 < row.max() / (row[row > 0].min() + 1) < 1.5
    assert len(set(ids(dealt.train, dealt.test))) == train.sum() + test.sum()


@given(st.integers(2, 8), st.integers(8, 20), st.integers(1, 8), st.integers(0, 99))
def test_each_client_has_exactly_its_classes(federation, numbered, classes, clients, each, seed):
    table = {"partition": "classes", "classes_per_client": min(each, classes), "clients": clients}
    dealt = federation(numbered([90] * classes, [40] * classes), seed, scaling="none", **table)
    train, test = counts(dealt.train, classes), counts(dealt.test, classes)
    assert ((train > 0).sum(0) == min(each, classes)).all() and ((train > 0) == (test > 0)).all()
    assert np.ptp((train > 0).sum(1)) <= 1
    assert len(set(ids(dealt.train, dealt.test))) == train.sum() + test.sum()


def test_classes_that_do_not_divide_are_taken_evenly():
    shares = partitions.class_shares(np.ones(47), Key(0).numpy(), 50, 2)
    assert set((shares > 0).sum(1)) == {2, 3}


def test_novel_classes_with_shards(federation, numbered):
    path = numbered([50] * 100, [10] * 100)
    dealt = federation(path, partition="shards", clients=64, novel_classes=True, scaling="none")
    train = counts(dealt.train, 100)
    assert train.sum(1).tolist() == [60] * 64 + [0] * 36
    assert (train.sum(0) == 60).all() and set(train.flat) <= {0, 30, 60}
    assert dealt.novel_test.y.bincount().tolist() == [0] * 64 + [60] * 20
    assert dealt.novel_validation.y.bincount().tolist() == [0] * 84 + [60] * 16
    assert dealt.test == [] and dealt.validation is None
    assert ids(dealt.train, [dealt.novel_test, dealt.novel_validation]) == list(range(6000))


def test_validation_comes_from_training_samples(federation, numbered):
    path = numbered([500] * 4, [100] * 4)
    dealt = federation(path, clients=8, validation_fraction=0.2, scaling="none")
    assert len(ids(dealt.validation)) == 400
    assert ids(dealt.train, dealt.validation) == list(range(2000))
    assert not counts(dealt.validation, 4)[counts(dealt.train, 4) == 0].any()


def test_natural_clients_keep_their_samples(federation, npz):
    owner = np.repeat([30, 7, 12], [10, 20, 2])
    path = npz(x=np.c_[owner, np.arange(32)], y=np.arange(32) % 2, client=owner)
    dealt = federation(path, partition="natural", scaling="none")
    for part in (dealt.train, dealt.test):
        assert [client.x[:, 0].unique().item() for client in part] == [7, 12, 30]
    assert [len(client) for client in dealt.test] == [4, 1, 2]
    assert sorted(torch.cat([c.x[:, 1] for c in dealt.train + dealt.test])) == list(range(32))


@given(
    st.dictionaries(st.integers(-9, 999), st.integers(2, 30), min_size=1, max_size=6),
    st.floats(0.01, 0.99),
    st.integers(0, 99),
)
def test_natural_splits_each_client_by_the_fraction(federation, npz, sizes, fraction, seed):
    owner = np.random.default_rng(seed).permutation(np.repeat(list(sizes), list(sizes.values())))
    rows = np.arange(len(owner))
    path = npz(x=rows, y=rows % 2, client=owner)
    dealt = federation(path, seed, partition="natural", test_fraction=fraction, scaling="none")
    for name, train, test in zip(sorted(sizes), dealt.train, dealt.test, strict=True):
        assert ids([train, test]) == np.flatnonzero(owner == name).tolist()
        assert len(train) and len(test) and abs(len(test) - fraction * sizes[name]) < 1


def test_natural_refuses_a_client_without_test_samples(refusal, npz):
    path = npz(x=np.eye(5, 6), y=[0, 1, 0, 1, 0], client=["ann", "ann", "bo", "cy", "cy"])
    assert "client 'bo' is left with no test sample" in refusal(path, partition="natural")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"clients": 1001}, "data.clients: 1000 test samples cannot give one to each of 1001"),
        ({"min_samples": 81}, "use at most 80"),
        ({"partition": "classes", "classes_per_client": 11}, "use from 1 to 10"),
        ({"partition": "classes", "clients": 4}, "use from 3 to 10"),
        ({"partition": "classes", "clients": 900}, "no test sample"),
        ({"partition": "classes", "clients": 900, "classes_per_client": 9}, "too few training"),
        ({"partition": "shards", "shards_per_client": 81}, "cannot make 4050 shards"),
    ],
)
def test_impossible_partitions_say_why(refusal, table, message):
    assert message in refusal(**table)


@pytest.mark.parametrize("clients", [50, 500])
def test_mnist5k_at_the_default_skew(federation, clients):
    for seed in range(10):
        assert_test_follows_training(federation(seed=seed, clients=clients))


@pytest.mark.parametrize("clients", [50, 500])
@pytest.mark.parametrize("concentration", [0.01, 0.1, 100])
def test_emnist_at_any_skew(federation, real_data, clients, concentration):
    dealt = federation(real_data / "emnist47.npz", clients=clients, concentration=concentration)
    assert sum(map(len, dealt.train)) == 40_044 and min(map(len, dealt.train)) >= 10
    assert np.abs(assert_test_follows_training(dealt)).max() < 2
