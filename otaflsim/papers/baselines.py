"""The settings of the methods that the MetaVers tables compare with.

They were chosen on the validation data of CIFAR-10 with 100 clients, and are used on all data.
"""

from otaflsim.core.settings import Table

_VISIT = {"local_steps": 10, "batch_size": 32}
_SHORT_VISIT = _VISIT | {"local_steps": 5}
_PLAIN_SGD = _VISIT | {"learning_rate": 0.05, "momentum": 0.0}
_ENVELOPE = {"batch_size": 20, "personal_steps": 3, "personal_rate": 0.02, "learning_rate": 0.06}
_STANDARD: dict[str, Table] = {
    **dict.fromkeys(("local", "lg-fedavg", "fedproto", "fedper", "fedbabu", "ditto"), _VISIT),
    "fedavg": _PLAIN_SGD,
    "knn-per": _PLAIN_SGD | {"interpolation": 0.7},
    "pfedme": _ENVELOPE | {"local_steps": 5},
    "per-fedavg": _SHORT_VISIT,
    "pfedhn": _VISIT | {"local_steps": 20, "private_head": True},
    "fedrep": _VISIT | {"head_steps": 10, "local_steps": 15},
}
_DIRICHLET: dict[str, Table] = {
    **dict.fromkeys(("fedopt", "fedbn", "ditto", "fedem"), _SHORT_VISIT),
    "fedavg": _PLAIN_SGD | {"local_steps": 5},
    "pfedme": _ENVELOPE | {"local_steps": 2},
}


def tuned(config: Table) -> Table:
    """Return the settings that were chosen for the method and benchmark of a flat ``config``."""
    name = config["algorithm.name"]
    chosen = (_DIRICHLET if "data.concentration" in config else _STANDARD).get(name, {})
    settings = {f"algorithm.{key}": value for key, value in chosen.items()}
    if name == "lg-fedavg":
        settings["algorithm.pretraining_rounds"] = 4 * config["rounds"] // 5
    if name == "pfedhn":  # one client a round, for as many visits as the others get from five
        settings |= {key: 5 * config[key] for key in ("rounds", "eval_every")}
    if name == "pfedgp" and config["model.name"] == "lenet":
        settings["model.projection"] = 84
    return settings
