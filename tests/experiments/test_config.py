import json
import subprocess
import sys
import tomllib
import warnings

import pytest
import tomli_w
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from otaflsim import Config, InputError
from otaflsim.experiments import overrides, tables
from otaflsim.experiments.config import parse_run
from otaflsim.learning.algorithms import ALGORITHMS
from otaflsim.links import SCHEMES


def resolve(base, *assignments):
    flat = overrides.override(tables.read(base), tables.parse_assignments(assignments))
    return tables.read(parse_run(flat))


@given(
    st.sampled_from(list(SCHEMES.builtin)),
    st.fixed_dictionaries(
        {
            f"{table}.name": st.sampled_from([name for name in family.builtin if name != "trace"])
            for table, family in tables.FAMILIES.items()
        }
    ),
)
def test_a_resolved_config_survives_toml(scheme, names):
    names["link.channel.name"] = names["link.channel.name"].replace("raytraced", "tdl")
    algorithm = ALGORITHMS.resolve(names["algorithm.name"])
    is_apart = algorithm.needs_each_upload or names["link.compressor.name"] in ("top-k", "d-dsgd")
    scheme = "digital" if is_apart else scheme
    if algorithm.embeds or algorithm.needs_class_labels:
        names["objective.name"] = "classification"
    if "optimizer" not in algorithm.model_fields:
        del names["algorithm.optimizer.name"]
    if scheme == "digital":
        del names["link.waveform.name"]
    if scheme != "digital" or names["link.compressor.name"] == "d-dsgd":
        del names["link.quantiser.name"]
    if names["link.scheduling.name"] == "cell-interior":
        names |= {"link.power": {}, "link.cell": {}}
    if names["protocol.name"] == "buffered":  # which refuses some algorithms and schedulers
        names |= {"protocol.name": "synchronous", "devices.clock_hz": [1e9, 2e9]}
    try:
        config = parse_run({"link.scheme": scheme, **names})
    except InputError:
        reject()  # some parts refuse each other, and Hypothesis fails the test if most do
    assert Config.parse(tomllib.loads(tomli_w.dumps(config.to_table()))) == config


def test_a_new_name_drops_only_the_keys_that_just_the_old_one_took():
    base = {"link": {"sigma_g": 0.1, "channel": {"name": "nakagami", "mu_h": 2, "sigma_h": 1}}}
    flat = resolve(base, "link.channel.name=Rayleigh", "link.scheme=inversion")
    assert flat["link.channel.mu_h"] == 2
    assert not {"link.channel.sigma_h", "link.sigma_g"} & flat.keys()
    with pytest.raises(InputError, match=r"link\.channel\.sigma_h"):
        resolve(base, "link.channel.sigma_h=1", "link.channel=rayleigh")
    with pytest.raises(InputError, match=r"link\.chanel"):
        resolve({"link": {"chanel": "tdl"}}, "link.scheme=digital")


def test_one_noise_key_clears_the_other():
    assert "link.sigma_g" not in resolve({"link": {"sigma_g": 0.1}}, "link.snr_db=3")
    assert "link.snr_db" not in resolve({"link": {"snr_db": 3}}, "LINK.Sigma_G=0.1")


def test_a_resolved_config_takes_new_data_and_partitions():
    flat = resolve(Config(), "data.path=own.npz", "data.partition=iid", "algorithm.name=metavers")
    assert not {"data.name", "data.concentration", "algorithm.alpha"} & flat.keys()
    assert "data.path" not in resolve({"data": {"path": "own.npz"}}, "data.name=mnist")
    assert resolve({"data": {"name": "emnist"}}, "data.path=gzip.zip")["data.name"] == "emnist"


def test_paths_are_relative_to_the_file_and_windows_files_read(tmp_path):
    text = '[Data]\r\nPath = "my données.npz"\r\n\r\n[sweep]\r\n"model.name" = ["m.py:M"]\r\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="")
    assert tables.read(tmp_path / "c.toml") == {
        "data.path": str(tmp_path / "my données.npz"),
        "sweep.model.name": [f"{tmp_path / 'm.py'}:M"],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"rounds = = 3", "line 1"),
        ("rounds = 3".encode("utf-16"), "UTF-8"),
        (b"#" * 1_000_001, "at most"),
        (b"a." * 20 + b"a = 1", "nest"),
        (b"rounds = 1\nRounds = 2", "twice"),
    ],
    ids=["syntax", "utf-16", "size", "depth", "repeat"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        tables.read(tmp_path / "c.toml")


@pytest.mark.parametrize(
    "line",
    [
        "link.sigma_g = 0,01",
        "link.sigma_g = .01",
        "link.debias = True",
        "link.scheme = analog",
        "link.scheme = “analog”",
        "rounds =\xa03",
        r'data.path = "C:\data\my.mat"',
    ],
)
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_typing_slip_is_shown_beside_the_right_forms(tmp_path, line, end):
    (tmp_path / "c.toml").write_text(f"seed = 0\n{line}{end}", encoding="utf-8")
    with pytest.raises(InputError, match=r"line 2.*ASCII, write 0\.01") as caught:
        tables.read(tmp_path / "c.toml")
    assert repr(line) in str(caught.value)


KEYS = {
    "seed": st.integers(0, 2**31),
    "rounds": st.integers(1, 10**4),
    "data.concentration": st.floats(1e-6, 1e9),
    "data.scaling": st.sampled_from(["none", "standard"]),
    "algorithm.batch_size": st.just("full") | st.integers(1, 999),
    "link.sigma_g": st.floats(0, 10),
    "link.debias": st.booleans(),
    "link.channel.mu_h": st.floats(0.01, 100),
}


@given(
    st.fixed_dictionaries({}, optional=KEYS),
    st.sampled_from([str, str.upper, str.title]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_file_and_assignments_give_the_values_typed(
    tmp_path_factory, values, case, encoding, newline
):
    typed = [
        f"{case(key)} = {json.dumps(case(value) if isinstance(value, str) else value)}"
        for key, value in values.items()
    ]
    path = tmp_path_factory.mktemp("mes réglages") / "essai é.toml"
    path.write_text("\n\n".join(["# Réglages", *typed]), encoding=encoding, newline=newline)
    usual = {
        k: v for k, v in resolve({}).items() if k != "link.snr_db" or "link.sigma_g" not in values
    }
    assert resolve(path) == resolve({}, *typed) == usual | values


@given(
    st.dictionaries(
        st.sampled_from([*KEYS, "data", "link", "link.channel", "model.name", "data.path"]),
        st.recursive(
            st.booleans() | st.integers() | st.floats() | st.text("a1,:é\n", max_size=3),
            lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
            max_leaves=3,
        ),
        max_size=2,
    )
)
@settings(max_examples=300)
def test_any_table_is_valid_or_refused_in_one_line(table):
    try:
        flat = resolve(table)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert resolve(flat) == flat


def test_checking_a_config_imports_nothing_heavy():
    script = (
        "import sys, otaflsim.cli\n"
        "from otaflsim.catalogue import catalogue\n"
        "from otaflsim import Config\n"
        "catalogue(), Config.parse({'link': {'channel': 'umi'}})\n"
        "print(sorted({'torch', 'numpy', 'pandas', 'scipy', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_new_algorithm_gets_its_own_optimizer_unless_one_was_chosen():
    assert resolve(Config(), "algorithm.name=metavers")["algorithm.optimizer.name"] == "adam"
    chosen = {"algorithm": {"optimizer": "adota"}}
    assert resolve(chosen, "algorithm.name=metavers")["algorithm.optimizer.name"] == "adota"


def assigned(base, *assignments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        flat = overrides.assign(tables.read(base), tables.parse_assignments(assignments))
    return parse_run(flat), [str(warning.message).partition(":")[0] for warning in caught]


@pytest.mark.parametrize(
    ("base", "assignments", "warned"),
    [
        ({"link.sigma_g": 0.1}, ["link.scheme=cotaf", "link.snr_db=3"], []),
        (Config(), ["link.scheme=digital", "link.snr_db=3"], []),
        ({"link.sigma_g": 0.1}, ["link.scheme=ideal"], []),
        ({"link.privacy": {}}, ["link.scheme=digital"], ["link.privacy"]),
        ({"link.impairments.cfo": 0.1}, ["link.scheme=digital"], ["link.impairments.cfo"]),
        ({"link.privacy": False}, ["link.scheme=digital"], []),
        ({"link.scheme": "digital", "link.bits": 4}, ["link.scheme=cotaf"], ["link.bits"]),
        ({"algorithm.alpha": 0.5}, ["algorithm.name=fedavg"], ["algorithm.alpha"]),
        (Config(), ["algorithm.name=metavers", "link.channel=tdl"], []),
        ({"link.compressor.fraction": 0.5}, ["link.compressor=false"], []),
    ],
)
def test_a_setting_that_a_new_choice_drops_is_warned_about(base, assignments, warned):
    assert assigned(base, *assignments)[1] == warned


@pytest.mark.parametrize(("old", "new"), [("cotaf", "digital"), ("digital", "cotaf")])
def test_the_surroundings_stay_when_the_scheme_changes(old, new):
    link = {"pilots.uses": 3, "ris.elements": 5, "neighbours.cells": 2, "cell": {}, "scheme": old}
    config, warned = assigned({"link": link}, f"link.scheme={new}")
    found = config.link.pilots.uses, config.link.ris.elements, config.link.neighbours.cells
    assert (config.link.scheme, found, warned) == (new, (3, 5, 2), [])


def test_digital_warns_of_inherited_soundings_that_it_has_no_use_for():
    config, _ = assigned({"link.pilots.every": 4}, "link.scheme=digital")
    assert [text.partition(":")[0] for text in config.link.cautions()] == ["link.pilots.every"]


def test_a_new_scheme_never_replaces_the_given_noise_by_a_default():
    with pytest.raises(InputError, match=r"link\.sigma_g: .* set link\.snr_db"):
        assigned({"link.sigma_g": 0.1}, "link.scheme=cotaf")


@pytest.mark.parametrize("old", ["link.compressor", "link.compressor.name"])
@pytest.mark.parametrize("new", ["link.compressor", "link.compressor.name"])
def test_either_spelling_of_a_name_replaces_the_other(old, new):
    base = {old: "projection", "link.compressor.fraction": 0.2, "link.compressor.iterations": 5}
    config, warned = assigned(base, f"{new}=rand-k")
    assert config.link.compressor.to_table() == {"name": "rand-k", "fraction": 0.2}
    assert warned == ["link.compressor.iterations"]
