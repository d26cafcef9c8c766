"""Decides which runaways a figure marks: those that have lowered the personalised accuracy."""

import pandas as pd

from otaflsim.core.runaway import has_suffered


def harmful(rows: pd.DataFrame) -> pd.Series:
    """Return for each row whether a runaway has harmed its run (its ``point``) by that round."""
    rows = rows.reindex(columns=["point", "runaway", "accuracy"])
    point, accuracy = rows["point"].fillna(0), rows["accuracy"].astype(float)
    # Where a table has no accuracy, nothing shows that the runaway was harmless.
    is_unknown = accuracy.groupby(point).transform("count") == 0
    suffers = has_suffered(accuracy, accuracy.groupby(point).cummax()) | is_unknown
    return ((rows["runaway"] > 0) & suffers).groupby(point).cummax()
