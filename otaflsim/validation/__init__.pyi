from .report import Report as Report
from .report import validate as validate
