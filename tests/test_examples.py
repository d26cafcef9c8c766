"""`otaflsim example`, from the checkout. `test_packaging.py` copies from a wheel."""

from pathlib import Path

import pytest

from otaflsim import examples

ROOT = Path(__file__).parents[1]


@pytest.fixture
def studies(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    (home / "learning").mkdir()
    files = {"study.toml": '# A study.\nname = "mine.py:Mine"', "mine.py": "# reads steps.csv"}
    for name, text in (files | {"steps.csv": "1", "other.toml": ""}).items():
        (home / "learning" / name).write_text(text)
    monkeypatch.setattr(examples, "_HOME", home)


def copied():
    return {path.name for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["study", "Study.toml", "learning/study.toml"])
def test_a_study_comes_with_the_files_that_it_names(cli, studies, name):
    assert cli("example", name)[0] == 0
    assert copied() == {"study.toml", "mine.py", "steps.csv"}
    status, out, _ = cli("example", name)
    assert status == 0 and "wrote" not in out


def test_an_edited_file_is_kept_and_nothing_is_copied(cli, studies):
    Path("learning").mkdir()
    Path("learning/mine.py").write_text("edited")
    status, _, error = cli("example", "study")
    assert status == 2 and "mine.py" in error and "--out" in error
    assert copied() == {"mine.py"} and Path("learning/mine.py").read_text() == "edited"
    assert cli("example", "study", "--out", "fresh")[0] == 0
    assert Path("fresh/learning/mine.py").exists()


def test_studies_are_listed_and_a_misspelt_one_is_suggested(cli, studies):
    assert ["learning/study.toml", "A", "study."] in map(str.split, cli("list")[1].splitlines())
    status, _, error = cli("example", "stuyd")
    assert status == 2 and "'study'" in error


def test_a_whole_folder_is_copied_by_its_name(cli):
    assert cli("example", "channels")[0] == 0
    originals = [*ROOT.glob("channels/*.toml"), *ROOT.glob("channels/*.py")]
    assert originals
    for original in originals:
        assert Path("channels", original.name).read_bytes() == original.read_bytes()
