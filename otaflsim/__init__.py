"""otaflsim simulates federated learning over radio waveforms.

``__init__.pyi`` lists the public names. Each is imported when it is first used, so that the command
line starts quickly.
"""

import lazy_loader

from otaflsim.core.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
