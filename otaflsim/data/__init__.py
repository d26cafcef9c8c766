"""Reads the named data sets and users' files, and partitions them among the clients."""

from otaflsim.data.catalog import DATASETS
from otaflsim.data.config import DataConfig, data_keys
from otaflsim.data.downloads import download
from otaflsim.data.federation import Federation
from otaflsim.data.loading import has_validation_set, load
from otaflsim.data.samples import Samples
from otaflsim.data.tensors import from_tensors, keep_at_most, split_validation

__all__ = [
    "DATASETS",
    "DataConfig",
    "Federation",
    "Samples",
    "data_keys",
    "download",
    "from_tensors",
    "has_validation_set",
    "keep_at_most",
    "load",
    "split_validation",
]
