"""Converts earlier formats to the current one in memory, and writes nothing.

This is the only code that knows an earlier format.

| Module | What it converts |
|---|---|
| `keys` | A config, by the table of the values that keys had in effect. |
| `manifests` | A manifest and its identity. |
| `classes` | The content of a scheme that a script defines. |
| `scores` | The rows of ``metrics.csv``, of ``results.csv`` and of a history. |
| `checkpoints` | A checkpoint. |
| `sweeps` | A point of a sweep's config. |
| `exports` | The folder of an exported round. |

`errata`, `link_errata` and `clashes` tell which runs are not continued. `old` reads their settings.
`keys`, `manifests` and `scores` work on plain tables, so that figures can be drawn without torch.
"""
