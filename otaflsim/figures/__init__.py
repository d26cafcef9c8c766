"""Result tables in, plots out. matplotlib and pandas load when a function is first asked for."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
