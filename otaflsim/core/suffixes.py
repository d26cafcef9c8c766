"""The suffixes by which a data file's format is known."""

ARRAYS = (".npz", ".mat", ".h5", ".hdf5", ".hdf")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
TABLES = (".csv", ".tsv", ".txt", ".csv.gz", *WORKBOOKS, *PARQUET)
