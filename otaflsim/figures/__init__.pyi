from .plotting import bars as bars
from .plotting import cost_to_target as cost_to_target
from .plotting import curves as curves
from .plotting import heatmap as heatmap
from .plotting import plot as plot
from .summary import run_summary as run_summary
from .tables import comparison_table as comparison_table
