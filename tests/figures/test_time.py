"""The clock's costs, the protocols' keys, and the timeline of a round."""

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

from otaflsim.core.errors import InputError
from otaflsim.figures import labels, plot, style
from otaflsim.figures.round_page import RoundPage, write_round_page

pytestmark = pytest.mark.filterwarnings("error")
KEYS = ("protocol.name", "protocol.deadline_seconds", "protocol.size")
CASES = {
    "Synchronous": (("synchronous", None, None), 4),
    "Synchronous, Deadline = 2 s": (("synchronous", 2, None), 2),
    "Buffered": (("buffered", None, 5), 1),
}
COSTS = {
    "elapsed_seconds": "Elapsed time (ms)",
    "downlink_seconds": "Downlink time (ms)",
    "compute_energy": "Computing energy (mJ)",
    "total_energy": "Total energy (mJ)",
}


@pytest.fixture
def sweep(make_run, tmp_path, monkeypatch):
    """Each case gains 0.4 in accuracy for every 4, 2 or 1 thousandths of each cost."""
    monkeypatch.chdir(tmp_path)
    return pd.concat(
        make_run(
            seed,
            [0, 0.4, 0.8],
            dict(zip(KEYS, values, strict=True)),
            **dict.fromkeys(COSTS, np.arange(3) * pace / 1000),
        )
        for values, pace in CASES.values()
        for seed in range(2)
    )


@pytest.mark.parametrize("cost", COSTS)
def test_a_cost_of_the_clock_is_read_at_a_target_and_at_an_amount(sweep, cost):
    text = plot(sweep, value=cost, target=0.6, unit="si", out="t.md")
    words, _, unit = COSTS[cost].partition(" (")
    assert f"{words} to 60% test accuracy ({unit}" in text
    assert sorted(pd.read_csv("t.csv")["mean"]) == pytest.approx([0.0015, 0.003, 0.006])
    text = plot(sweep, at={cost: 0.002}, versus="buffered", out="a.md")
    assert f"at {words.lower()} 2 {unit[:-1]}" in text
    assert sorted(pd.read_csv("a.csv")["mean"].dropna()) == pytest.approx([-0.6, -0.4])


def test_each_protocol_is_named_by_its_own_keys(sweep):
    figure = plot(sweep, x="elapsed_seconds", xunit="si")
    legend = figure.legends[0]
    assert {text.get_text().replace("\n", " ") for text in legend.get_texts()} == set(CASES)
    assert figure.axes[0].get_xlabel() == COSTS["elapsed_seconds"]
    assert "Airtime to 60%" in plot(sweep, target=0.6, out="t.md")


@pytest.mark.parametrize(
    "options",
    [{"x": "total_energy"}, {"at": "total_energy=0.001"}, {"value": "total_energy", "target": 0.5}],
)
def test_runs_without_the_cost_are_refused(sweep, options):
    with pytest.raises(InputError, match=r"these runs do not log it; give them a \[devices\]"):
        plot(sweep.drop(columns="total_energy"), **options)
    sweep["total_energy"] = sweep["total_energy"].where(sweep["protocol.name"] != "buffered")
    with pytest.raises(InputError, match=r"those of Buffered; give them a \[devices\]"):
        plot(sweep, **options)
    failed = sweep[sweep["total_energy"].isna() & (sweep["round"] == 0)]
    failed = failed.assign(status="failed", round=np.nan)
    assert "2F" in plot(pd.concat([sweep.dropna(subset="total_energy"), failed]), out="t.md")


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("devices.clock_hz", "[500000000.0, 2000000000.0]", "Clock = 0.5–2 GHz"),
        ("protocol.size", "5", "Buffer = 5"),
        ("link.downlink.snr_db", "10", "Downlink SNR = 10 dB"),
        ("link.downlink.scheme", "digital", "Digital downlink"),
    ],
)
def test_a_key_is_not_taken_for_another(key, value, text):
    assert labels.series_text([key], [value], str) == text


@pytest.mark.parametrize("clients", [3, 1000])
def test_the_briefest_span_of_a_timeline_is_visible(clients, tmp_path):
    """One client's downlink is 10,000 times shorter than the round."""
    spans = [(n, "computing", 500.0, 501 - n / clients / 2) for n in range(clients)]
    spans.append((1, "downlink", 500.2, 500.2001))
    timeline = pd.DataFrame(spans, columns=["client", "activity", "start", "end"])
    timeline.attrs |= {"start": 500.0, "end": 501.0}
    table = pd.DataFrame({"status": ["sent"], "attacker": [False]})
    page = RoundPage(["Round", "link"], "", "", table, {}, None, "", table[:0], [], timeline)
    write_round_page(page, tmp_path / "page.png")
    pixels = matplotlib.image.imread(tmp_path / "page.png")[..., :3]
    green, sky = (np.isclose(pixels, to_rgb(style.COLOURS[i]), atol=0.01).all(-1) for i in (2, 6))
    rows = sky.sum(1) > pixels.shape[1] / 4
    left, right = np.flatnonzero(sky[rows].any(0))[[0, -1]]
    columns = np.flatnonzero(green[rows].any(0))
    assert len(columns) >= 3
    assert (columns.mean() - left) / (right - left) == pytest.approx(0.2, abs=0.01)
