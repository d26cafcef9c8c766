"""Runs the command line as ``python -m otaflsim``."""

from otaflsim.cli import main

if __name__ == "__main__":
    main()
