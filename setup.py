"""Adds the top-level folders of studies to the package. MANIFEST.in takes all that they hold."""

from setuptools import find_packages, setup

STUDIES = {f"otaflsim.studies.{name}": name for name in ("channels", "learning", "waveforms")}

setup(packages=[*find_packages(include=["otaflsim", "otaflsim.*"]), *STUDIES], package_dir=STUDIES)
