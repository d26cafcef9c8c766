import json

import pytest

from otaflsim.core.errors import InputError, SimulationWarning
from otaflsim.figures.request import make_chart
from otaflsim.figures.results import gather

HEADER = "point,label,seed,model.norm,status,round,accuracy\n"


def run_folder(path, config, accuracy, status="done"):
    path.mkdir(parents=True)
    (path / "metrics.csv").write_text(f"round,accuracy\n0,0.1\n5,{accuracy}\n")
    (path / "manifest.json").write_text(json.dumps({"status": status}))
    (path / "config.toml").write_text(config)
    return path


def test_run_folders_pool_seeds_and_split_by_what_else_differs(tmp_path):
    folders = [
        run_folder(tmp_path / "a", "seed = 0\nlink.sigma_g = 1e-3", 0.5),
        run_folder(tmp_path / "b", "seed = 1\nlink.sigma_g = 0.001", 0.7),
        run_folder(tmp_path / "c", "seed = 0\nlink.sigma_g = 0.1", 0.2, "running"),
    ]
    rows = make_chart(gather(folders), kind="bars").rows
    assert list(rows["link.sigma_g"]) == ["0.001", "0.1"]
    assert rows["mean"][0] == pytest.approx(0.6)
    assert list(rows["pending"]) == [0, 1]


def test_a_legend_gives_every_change(tmp_path, recwarn):
    def chart(name, one, other, **options):
        configs = enumerate((one, other))
        folders = [run_folder(tmp_path / f"{name}{i}", text, 0.5) for i, text in configs]
        return make_chart(gather(folders), **options)

    both = "link.impairments.cfo = 0", "link.impairments.cfo = 0.1\nlink.pilots.uses = 4"
    assert chart("both", *both).by == ("link.impairments.cfo", "link.pilots.uses")
    with pytest.warns(SimulationWarning, match=r"also differ in link\.pilots\.uses"):
        assert chart("along", *both, x="cfo").by == ()
    assert chart("named", *both, by=["source"]).by == ("source",)
    chart("scheme", 'link.scheme = "analog"', 'link.scheme = "digital"\nlink.bits = 4')
    chart("table", "seed = 0", "seed = 0\nlink.pilots.uses = 4\nlink.pilots.every = 8")
    assert not recwarn.list


def test_a_sweep_that_was_killed_says_so(tmp_path):
    (tmp_path / "results.csv").write_text("point,label,seed,link.snr_db,status\na,,0,1,pending\n")
    with pytest.raises(InputError, match=r"no results yet.*resume"):
        gather([tmp_path])


def test_equal_configs_and_separate_sweeps_are_kept_apart(tmp_path, grid):
    twins = [run_folder(tmp_path / name / "run", "seed = 0", 0.5) for name in "ab"]
    assert list(make_chart(gather(twins), kind="bars").rows["source"]) == ["a/run", "b/run"]
    later = grid.assign(seed=grid["seed"] + 3)
    assert make_chart(gather([grid, later])).by[0] == "source"


def test_text_stays_text(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("\ufeff" + HEADER + "a,007,0,None,done,0,0.5\n\nb,NA,0,,done,0,nan\n", "utf-8")
    rows = gather([tmp_path]).rows
    assert list(rows["label"]) == ["007", "NA"]
    assert list(rows["model.norm"]) == ["None", ""]


def test_where_matches_any_spelling_and_joins_alternatives(grid):
    rows = gather([grid]).where(["Sigma_G=1e-3", "sigma_g = 0", "link.channel.mu_h=1"]).rows
    assert rows["point"].nunique() == 6
    assert set(rows["link.sigma_g"]) == {"0", "0.001"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (HEADER, "no rows"),
        ("round;accuracy\n1.000;0,5\n", "line 2: '1.000' stands among decimal commas"),
        ("round;mse\n0;1.234\n", "line 2: '1.234' may be a fraction or thousands"),
        (HEADER + 'a,,0,,done,0,0.1\n\na,,0,,done,5,"0,5"\n', "line 4: accuracy is '0,5'"),
        (HEADER + "a,,0,,done,0,0,5\n", "line 2"),
        (HEADER + "a,,0,,done,0,0.1\na,,0,none,done,5,0.5\n", "line 3 differs"),
        (HEADER + "a,,0,,finished,0,0.5\n", "line 2: status"),
        (HEADER + "a,,0,,done,0,0.5\n" * 2, "line 3 repeats"),
        ("seed,scheme,accuracy\n0,a,0.5\n", "seed, the swept keys, status"),
        ("round,accuracy,accuracy\n0,0.5,0.6\n", "two columns"),
    ],
)
def test_bad_tables_are_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        gather([tmp_path / "t.csv"])


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        gather([tmp_path / "absent"])
    folder = run_folder(tmp_path / "a", "seed = 0", 0.5)
    with pytest.raises(InputError, match="given twice"):
        gather([folder, folder])
    (folder / "manifest.json").write_text("{")
    with pytest.raises(InputError, match=r"manifest\.json is damaged"):
        gather([folder])
