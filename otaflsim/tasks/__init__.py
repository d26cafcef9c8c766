"""The named data sets in which each client is a separate task."""

from otaflsim.core.keys import Key
from otaflsim.data import DataConfig, Federation


def load(config: DataConfig, key: Key) -> Federation:
    """Draw the clients of ``config``, as tensors on the CPU. ``key`` is the seed's root key."""
    from otaflsim.tasks.base import Tasks
    from otaflsim.tasks.demodulation import Demodulation
    from otaflsim.tasks.omniglot import Omniglot
    from otaflsim.tasks.sinusoids import Sinusoids

    kinds: dict[str | None, type[Tasks]] = {
        "sinusoids": Sinusoids,
        "demodulation": Demodulation,
        "omniglot": Omniglot,
    }
    return kinds[config.name](config, key).federation()
