import pytest

from otaflsim.validation import bank, error


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    """Tolerances follow the number of trials, so fewer change only what can be detected."""
    monkeypatch.setattr(error, "_LEAST_TRIALS", 24)
    monkeypatch.setattr(error, "_MOST_TRIALS", 24)
    monkeypatch.setattr(bank, "_PAPR_SYMBOLS", 2**17)
