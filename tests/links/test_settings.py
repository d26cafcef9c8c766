import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import Plan, Scheme, link_keys, make_link
from otaflsim.links.schemes.analog import Analog

MOVING = {"name": "tdl", "speed_mps": 3}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"scheme": "analogue"}, "link.scheme: unknown .*'analogue'.*'analog'"),
        ({"sigma": 1}, "link.sigma: .*analog.*'sigma_g'"),
        ({"sigma_g": -1}, "link.sigma_g: .*greater.* 0"),
        ({"sigma_g": float("nan")}, "link.sigma_g: .*finite"),
        ({"sigma_g": 1, "snr_db": 3}, "link.sigma_g: .*snr_db"),
        ({"scheme": "cotaf", "sigma_g": 1}, "link.sigma_g: only analog"),
        ({"scheme": "ideal", "sigma_g": -1}, "link.sigma_g: should be greater"),
        ({"scheme": "ideal", "bits": 3}, "link.bits: .*key.*ideal"),
        ({"scheme": "digital", "fidelity": "symbol"}, "link.fidelity: .*key.*digital"),
        ({"waveform": "ofmd"}, "link.waveform.name: unknown waveform 'ofmd'"),
        ({"waveform": {"rolloff": 1}}, "link.waveform.rolloff: .*key.*ofdm"),
        ({"channel": {"mu_h": 0}}, "link.channel.mu_h: .*greater than 0"),
        ({"fidelity": "symbol", "impairments": {"cfo": 1}}, "link.impairments.cfo: symbol"),
        ({"fidelity": "symbol", "impairments": {"clip_db": 0}}, "link.impairments.clip_db: symbol"),
        ({"fidelity": "symbol", "impairments": {"interference": {}}}, "link.impairments.interf"),
        ({"fidelity": "symbol", "channel": MOVING}, "link.channel: .*fidelity.*Doppler"),
        (
            {"sigma_g": 0, "impairments": {"interference": {}}},
            "link.sigma_g: the level of the interference",
        ),
        ({"sigma_g": 0, "privacy": {}}, "link.sigma_g: privacy .*noise"),
        ({"privacy": {}, "impairments": {"cfo": 1}}, "link.impairments.cfo: the privacy bound"),
        ({"scheme": "obda", "privacy": {}}, "link.privacy: .*linear"),
        ({"scheme": "fsk-vote", "impairments": {"csi_error": 0.1}}, "link.impairments.csi_error"),
        (3, "link: .*name.*scheme"),
    ],
)
def test_a_bad_table_gets_one_line(table, message):
    with pytest.raises(InputError, match=f"^{message}[^\n]*$"):
        make_link(table)


def test_only_the_noise_in_force_is_in_the_table():
    def noise(table):
        return {k: v for k, v in make_link(table).to_table().items() if k in ("sigma_g", "snr_db")}

    assert noise(None) == {"snr_db": 20}
    assert noise({"sigma_g": 1e-3}) == {"sigma_g": 1e-3}
    assert noise({"SNR_dB": 5}) == {"snr_db": 5}
    assert noise({"Scheme": "COTAF"}) == {"snr_db": 20}
    assert noise({"scheme": "ideal", "sigma_g": 1, "impairments": {"cfo": 1}}) == {}
    assert link_keys("analog") <= link_keys("ideal")


def test_a_link_object_is_named():
    assert make_link(Analog(sigma_g=0.5)) == make_link({"sigma_g": 0.5})


def test_checking_a_table_imports_nothing_heavy():
    script = (
        "import sys; from otaflsim.links import *; from otaflsim.waveforms import BANKS\n"
        "[make_link({'scheme': name, 'channel': 'umi'}) for name in SCHEMES.builtin]\n"
        "[make_link({'waveform': name}) for name in BANKS.builtin]\n"
        "sys.exit(bool({'torch', 'numpy', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (np.ones(4), {}, r"expected shape \[clients, d\]"),
        (np.ones((0, 4)), {}, r"expected shape \[clients, d\]"),
        (np.ones((2, 4), int), {}, "expected real floating point"),
        (np.ones((2, 4), complex), {}, "expected real floating point"),
        (np.ones((2, 4)), {"clients": [1]}, "1 ids for 2 rows"),
        (np.ones((2, 4)), {"clients": [1, 1]}, "appears twice"),
        (np.ones((2, 4)), {"clients": [1, 5], "population": 5}, "from 0 to 4"),
        (np.ones((2, 4)), {"round": -1}, "rounds count from 0"),
    ],
)
def test_bad_updates_are_refused(rows, keys, message):
    with pytest.raises(InputError, match=message):
        make_link().aggregate(rows, **keys)


def test_each_client_sends_exactly_once():
    uplink = make_link().open(Key(0), [0, 1], 3, round=0, population=2)
    uplink.add([0], torch.ones(1, 3))
    with pytest.raises(InputError, match="sends once"):
        uplink.add([0], torch.ones(1, 3))
    with pytest.raises(InputError, match="client 1 has not sent"):
        uplink.close()


def test_what_a_link_cannot_give_is_refused(updates):
    with pytest.raises(InputError, match="use ideal or digital"):
        make_link().open(Key(0), [0], 3, round=0, population=1, separate=True)
    for table in ({"fidelity": "symbol"}, {"scheme": "digital"}):
        with pytest.raises(InputError, match="makes no samples"):
            make_link(table).aggregate(updates(), capture=True)


def test_a_plan_of_the_wrong_shape_is_refused(updates):
    class Careless(Scheme):
        def plan(self, csi):
            return Plan(torch.ones(len(csi.response)), torch.ones(1, 1))

    problem = "precoder of shape [4]; give [clients, 1] or [clients, bins], here [4, 1] or [4, 64]"
    with pytest.raises(InputError, match=re.escape(problem)):
        make_link(Careless()).aggregate(updates())


@pytest.mark.parametrize("convert", [torch.Tensor.clone, torch.Tensor.numpy])
def test_a_plan_may_hold_arrays_and_numbers(convert):
    class Plain(Scheme):
        def plan(self, csi):
            return Plan(convert(1 / csi.response[:, 0]), 1 / len(csi.response))

    rows = np.random.default_rng(0).normal(size=(3, 10))
    estimate = make_link(Plain(snr_db=300)).aggregate(rows).estimate
    np.testing.assert_allclose(estimate, rows.mean(axis=0), rtol=1e-10)


def test_a_field_that_takes_the_name_of_a_key_is_refused():
    class Clashing(Scheme):
        power: float = 2.0

        def plan(self, csi):
            return Plan(1, 1)

    class Quieter(Scheme):
        snr_db: int = 3
        plan = Clashing.plan

    with pytest.raises(InputError, match=r"^power: Clashing .*rename"):
        Clashing.parse({})
    assert make_link(Quieter()).aggregate([[1.0]]).snr_db == 3


class Scaled(Scheme):
    gain: float = 1.0

    def plan(self, csi):
        return Plan(1, self.gain)


def test_a_links_attributes_are_its_keys_and_its_schemes():
    table = {"gain": 2.0, "snr_db": 3.0}
    for link in (Scaled.parse(table), make_link(Scaled(**table))):
        assert (link.gain, link.snr_db) == (2, 3)
        assert table.items() <= link.to_table().items()
        assert pickle.loads(pickle.dumps(link)) == link
        changed = link.model_copy(update={"gain": 4.0, "fidelity": "symbol"})
        assert (changed.transceiver.gain, changed.fidelity, link.gain) == (4, "symbol", 2)


def test_a_scheme_names_what_it_does_not_have():
    with pytest.raises(InputError, match=r"gian: .*Scaled.*'gain'"):
        Scaled.parse({"gian": 1})
    with pytest.raises(ValueError, match="did you mean 'snr_db'"):
        Scaled(snrdb=1)
    with pytest.raises(InputError, match=r"link\.transceiver: is not a key"):
        make_link({"transceiver": Scaled()})
    with pytest.raises(AttributeError, match=r"make_link\(Scaled\(\.\.\.\)\)"):
        Scaled().aggregate([[1.0]])


def test_a_scheme_reads_the_keys_of_the_link_that_holds_it():
    scheme = Scaled(snr_db=3.0)
    assert scheme != Scaled(snr_db=4.0) and "snr_db=3.0" in repr(scheme)
    assert len({scheme, Scaled(snr_db=3.0), Scaled()}) == 2
    link = make_link(scheme)
    louder = link.model_copy(update={"snr_db": 9.0})
    assert (link.transceiver.snr_db, louder.transceiver.snr_db) == (3, 9)
    assert Scaled.parse({"waveform": "nr"}).transceiver.bandwidth_hz == 30.72e6
