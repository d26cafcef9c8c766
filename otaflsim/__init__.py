"""Federated learning over simulated radio waveforms.

The public names are those of ``__init__.pyi``. Each is imported when it is first used, which keeps
the command line quick.
"""

import lazy_loader

from otaflsim.core.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
