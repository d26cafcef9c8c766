"""The real downlink against closed forms, and what protocols rely on."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import special, stats

from otaflsim.core.errors import InputError
from otaflsim.core.keys import Key
from otaflsim.links import make_link
from otaflsim.links.radio.fading import Fading

KEY, HERTZ = Key(3), 15.36e6
SCHEMES = ["analog", "digital"]


def link_with(scheme, link=None, **keys):
    return make_link({"downlink": {"scheme": scheme, **keys}, **(link or {})})


def signs(d, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).choice([-1.0, 1.0], d))


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def send(link, clients, values, round=0, state=None, population=None, **options):
    """The cast, and what those who heard it hold: [heard, d]."""
    clients, population = list(clients), population or max(clients) + 1
    of = (lambda chunk: values[list(chunk)]) if values.ndim == 2 else (lambda chunk: values)
    cast = link.cast(KEY, round, population, clients, of, state or {}, **options)
    if not cast.heard:
        return cast, None
    held = link.received(KEY, round, population, cast.heard, of(cast.heard), cast.record)
    return cast, held.expand(len(cast.heard), -1)


def errors(held, values):
    return (held - values).square().mean(1).numpy()


def test_analog_noise_and_outage_follow_the_fading(assert_mean):
    values = 3 * signs(16)
    cast, held = send(link_with("analog", snr_db=10, threshold=0.2), range(6000), values)
    assert_mean(errors(held, values) / 9, 0.1493)
    assert_mean(np.isin(range(6000), cast.heard), math.exp(-0.2))


def test_antennas_share_the_power_and_bring_diversity(assert_mean):
    link = link_with("analog", {"scheme": "digital", "antennas": 4}, snr_db=10, threshold=0)
    assert_mean(errors(send(link, range(1500), signs(16))[1], signs(16)), 0.1 * 4 / 3)


def test_a_selective_channel_leaves_the_error_of_an_unbiased_mmse_equaliser(assert_mean):
    """With many independent bins, each client has the mean σ²·exp(σ²)·E1(σ²) before unbiasing."""
    link = link_with("analog", {"channel": {"name": "multipath", "taps": 512}}, snr_db=10)
    mse = errors(send(link, range(100), signs(1024))[1], signs(1024))
    assert_mean(mse / (1 + mse), 0.2015)


def test_a_selective_channel_has_the_capacity_of_its_bins(assert_mean):
    link = link_with("digital", {"channel": {"name": "multipath", "taps": 128}}, snr_db=10)
    seconds = np.array([send(link, [0], signs(9992), t)[0].seconds for t in range(40)])
    rates = 80_000 / (seconds * HERTZ) * (1024 + 127) / 1024
    assert_mean(rates, math.exp(0.1) * special.exp1(0.1) / math.log(2))


def test_analog_differences_add_up_their_noise_until_the_whole_is_sent(assert_mean):
    keys = {"snr_db": 10, "send": "difference", "whole_every": 50}
    link, state = link_with("analog", {"channel": "constant"}, **keys), {}
    for round in range(51):
        values = (round + 1) * signs(500)
        cast = link.cast(KEY, round, 8, range(8), lambda _, v=values: v, state)
        state = cast.state
        if round >= 49:
            held = link.received(KEY, round, 8, range(8), values, cast.record)
            assert_mean((held - values).square().ravel(), 5.0 if round == 49 else 0.1 * 51**2)


def test_a_client_keeps_its_noise_unless_it_missed_a_round(assert_mean):
    link = link_with("analog", {"channel": "constant"}, snr_db=10, send="difference")
    values = signs(2048)
    first, before = send(link, [0, 1], values, population=3)
    second, after = send(link, [2, 1], values, 4, first.state)
    third, last = send(link, [0, 1], values, 9, second.state, 3)
    fourth, fresh = send(link, [0, 1], values, 10, third.state, 3)
    assert torch.equal(after[1], before[1]) and torch.equal(last[1], before[1])
    for anew, old in ((last[0], before[0]), (fresh[1], before[1])):
        assert_mean((anew - old).square(), 0.2)
    assert second.seconds == 2 * first.seconds == 2 * fourth.seconds


@pytest.mark.parametrize(("count", "rate"), [(10, 0.8603), (100, 0.1321)])
def test_a_multicast_goes_at_the_weakest_clients_rate(assert_mean, count, rate):
    link, values = link_with("digital", snr_db=10, threshold=0), signs(9992)
    casts = [link.cast(KEY, t, count, range(count), lambda _: values, {}) for t in range(400)]
    assert_mean([80_000 / (cast.seconds * HERTZ) for cast in casts], rate)


def test_a_fixed_rate_fixes_the_time_and_loses_the_weak(assert_mean):
    link = link_with("digital", snr_db=10, rate=0.5, bits=4)
    cast, _ = send(link, range(8000), signs(100), side_values=3)
    assert_mean(~np.isin(range(8000), cast.heard), 1 - math.exp(-(2**0.5 - 1) / 10))
    assert cast.seconds * HERTZ == pytest.approx((400 + 5 * 32) / 0.5)


def test_digital_differences_keep_one_copy_whose_error_does_not_grow():
    link = link_with("digital", {"channel": "constant"}, bits=4, rate=1, send="difference")
    values, state, seconds = 100 * normal(200), {}, []
    for round in range(30):
        values = values + 0.01 * signs(200, round)
        cast, held = send(link, [0, 1, 2] if round == 20 else [0, 1], values, round, state, 3)
        state = cast.state
        seconds.append(cast.seconds * HERTZ)
        assert (held - values).abs().max() < 0.02 / 13 + 1e-9
    assert (held != values).any()
    assert [seconds[t] for t in (0, 10, 20)] == pytest.approx([6400, 864, 6400 + 864])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("what", ["model", "difference", "own"])
def test_received_is_pure_and_exact_without_noise(scheme, what):
    keys = {"send": "model" if what == "own" else what, "threshold": 0}
    exact = keys | {"snr_db": 300} | ({"bits": 32} if scheme == "digital" else {})
    link, clean, states = link_with(scheme, **keys), link_with(scheme, **exact), ({}, {})
    for round, clients in enumerate([[4, 1, 2], [5, 2, 4, 0], [0, 4, 3]]):
        values = normal(*((6, 33) if what == "own" else (33,)), seed=round)
        cast, held = send(link, clients, values, round, states[0], 6, receiver=2)
        perfect, same = send(clean, clients, values, round, states[1], 6)
        both = cast.record | {f"state.{name}": own for name, own in cast.state.items()}
        stored = safetensors.torch.load(safetensors.torch.save(both))
        states = {name: stored[f"state.{name}"] for name in cast.state}, perfect.state
        assert cast.heard == clients
        assert torch.allclose(same, values[clients] if what == "own" else values, atol=1e-7)
    assert not torch.allclose(held, same, atol=1e-4)
    for row, client in enumerate(clients):
        sent = values[[client]] if what == "own" else values
        assert torch.equal(link.received(KEY, 2, 6, [client], sent, stored).ravel(), held[row])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_record_does_not_grow_as_clients_times_entries(scheme):
    link, state, values = link_with(scheme, send="difference"), {}, signs(1000)
    for round in range(12):
        _, _, record, state = link.cast(KEY, round, 300, range(300), lambda _: values, state)
        for kept in (record, state):
            assert sum(own.numel() for own in kept.values()) <= 1000 + 11 * 300 + 10


@pytest.mark.parametrize("scheme", SCHEMES)
def test_clients_with_values_of_their_own_take_turns(scheme):
    link, rows = link_with(scheme, {"channel": "constant"}), normal(3, 2048)
    rows *= torch.tensor([[1.0], [1e3], [1e-3]])
    cast, held = send(link, range(3), rows)
    assert cast.seconds == pytest.approx(3 * send(link, range(3), rows[0])[0].seconds)
    relative = errors(held, rows) / errors(0, rows)
    assert relative == pytest.approx(0.01 if scheme == "analog" else 1.2e-4, rel=0.4)
    with pytest.raises(InputError, match=r"downlink\.send: each client"):
        send(link_with(scheme, send="difference"), range(3), rows)


def test_analog_pays_for_the_waveform_and_the_exact_values():
    waveform = {"channel": "constant", "waveform": {"block": 64, "prefix": 16}}
    cast, _ = send(link_with("analog", waveform), range(4), signs(130), side_values=5)
    assert cast.seconds * HERTZ == pytest.approx(2 * 80 + 6 * 16)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_broadcast_that_nobody_hears_takes_time(scheme):
    unheard, heard = (
        send(link_with(scheme, {"channel": "constant"}, threshold=t), range(3), signs(64))[0]
        for t in (2, 1)
    )
    assert (unheard.heard, heard.heard) == ([], [0, 1, 2])
    assert unheard.seconds == heard.seconds > 0


@pytest.mark.parametrize("channel", ["rayleigh", "frozen", "echoes", "trace"])
def test_outage_says_nothing_of_the_uplinks_fading(channel, echoes, tmp_path):
    taps = normal(4, 600, 1, 2).numpy().view(complex)[..., 0]
    np.savez(tmp_path / "t.npz", h=np.concatenate([taps, normal(60, 600, 1, seed=1).numpy()]))
    trace = {"name": "trace", "path": str(tmp_path / "t.npz")}
    table = {"frozen": {"correlation": 1}, "echoes": echoes, "trace": trace}.get(channel, channel)
    link = link_with("analog", {"channel": table}, threshold=0.7)
    heard = np.isin(range(600), send(link, range(600), signs(2), 1)[0].heard)
    uplink = Fading(link.channel, KEY, range(600), link.grid(1, 600)).gain[0].numpy()
    assert abs(stats.spearmanr(heard, uplink).statistic) < 4 / math.sqrt(600)


@pytest.mark.parametrize("has_power", [False, True])
def test_the_long_term_gains_are_the_uplinks(has_power):
    table = {"channel": "constant", "cell": {"shadowing_db": 6}}
    table |= {"power": {"noise_figure_db": 5}} if has_power else {}
    link = link_with("analog", table, **({"tx_dbm": 10} if has_power else {"snr_db": 7}))
    gains = link.cell.power_gains(KEY.child("geometry"), 5)[:, 0]
    noise_dbm = -174 + 10 * math.log10(HERTZ) + 5
    snr = gains * 10 ** ((10 - noise_dbm) / 10) if has_power else gains / 1e-9 * 10**0.7
    found = errors(send(link, range(5), signs(20_000))[1], signs(20_000))
    assert found == pytest.approx(1 / snr, rel=4 * math.sqrt(2 / 20_000))


def test_a_3gpp_channel_keeps_its_drop_and_fades_anew(monkeypatch, rough):
    drawn = []
    spy = lambda *arguments: drawn.append(Fading(*arguments)) or drawn[-1]  # noqa: E731
    monkeypatch.setattr("otaflsim.links.downlink.audience.Fading", spy)
    link = link_with("digital", {"channel": {"name": "umi", "path_loss": True}})
    send(link, range(4), signs(8))
    up, down = Fading(link.channel, KEY, range(4), link.grid(0, 4)).taps, drawn[0].taps
    assert torch.allclose(up.mean_power, down.mean_power)
    assert not torch.allclose(up.gains, down.gains)


def test_the_ideal_link_has_the_downlink_of_its_radio(echoes):
    table = {"channel": echoes, "waveform": {"prefix": 100}, "antennas": 2}
    radio, ideal = (link_with("analog", table | {"scheme": s}) for s in ("blind", "ideal"))
    ideal = make_link(ideal.to_table())
    (first, held), (second, same) = (send(link, range(5), signs(64)) for link in (radio, ideal))
    assert first.seconds == second.seconds and torch.equal(held, same)


def test_broadcast_marks_outage_with_nan():
    link, rows = link_with("analog", threshold=0.7), normal(8, 5)
    for values in (rows, rows[0]):
        cast, held = send(link, range(8), values, 2)
        arrived = link.broadcast(KEY, range(8), values, round=2)
        assert 0 < len(cast.heard) == 8 - arrived.isnan().all(1).sum() < 8
        assert torch.equal(arrived[cast.heard], held)
    assert "analog downlink at 20 dB" in link.stated_assumptions(20)
    with pytest.raises(InputError, match="remembers no earlier round"):
        link_with("analog", send="difference").broadcast(KEY, [0], rows[0], round=0)


def test_without_a_scheme_the_table_and_the_draws_are_those_of_plain_noise():
    link, values = make_link({"downlink": {"snr_db": 20}}), signs(9)
    cast, held = send(link, [4], values, 2)
    noise = KEY.child("downlink", 2, 4).numpy().standard_normal(9, np.float32)
    assert (held[0] - values).numpy() == pytest.approx(noise / 10)
    assert cast.seconds is None and link.to_table()["downlink"] == {"snr_db": 20}


@pytest.mark.parametrize(
    ("scheme", "link", "keys", "message"),
    [
        (None, {}, {"threshold": 0}, "threshold: has no effect"),
        ("analog", {}, {"bits": 4}, 'bits: .*"digital"'),
        ("analog", {}, {"whole_every": 4}, "whole_every: .*difference"),
        ("digital", {}, {"whole_every": 4, "send": "difference"}, 'whole_every: .*"analog"'),
        ("digital", {}, {"bits": 1, "send": "difference"}, "bits: with one bit"),
        ("analog", {}, {"tx_dbm": 30}, "tx_dbm: needs"),
        ("analog", {"power": {}}, {"snr_db": 3}, "snr_db: link.power"),
        ("analog", {"ris": {}}, {}, "scheme: the surface"),
        ("analog", {"scheme": "ideal", "ris": {}}, {}, "scheme: the surface"),
        ("digital", {"neighbours": {}, "cell": {}}, {}, "scheme: the other cells"),
    ],
)
def test_what_cannot_be_honoured_is_refused(scheme, link, keys, message):
    with pytest.raises(InputError, match=rf"downlink\.{message}"):
        link_with(scheme, link, **keys)
