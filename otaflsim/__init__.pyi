from .core.errors import InputError as InputError
from .core.errors import SimulationWarning as SimulationWarning
from .experiments.config import Config as Config
from .experiments.loading import load as load
from .experiments.running import Result as Result
from .experiments.running import run as run
from .experiments.sweeps.sweeping import sweep as sweep
from .figures import plot as plot
from .links import Reception as Reception
from .links import make_link as make_link
from .validation import validate as validate

__version__: str
