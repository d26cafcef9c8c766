"""Detects plug-ins that change themselves between rounds, which a checkpoint cannot store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from otaflsim.core.content import Opaque, fingerprint
from otaflsim.core.errors import InputError
from otaflsim.core.family import is_built_in
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings, inner_tables
from otaflsim.links.scheme import HOLDER_KEYS


class MutationWatch:
    """Compares the plug-ins with their state after round 1, after rounds 2, 4, 8 and so on.

    A cache that is filled in round 1 therefore does not count as a change.
    """

    def __init__(self, config: Settings) -> None:
        self._plug_ins = dict(plug_ins(config))
        self._rounds = 0
        self._seen: dict[str, dict[str, str]] = {}
        self._generators = ""

    def after_round(self, *, is_last: bool = False) -> None:
        """Refuse a plug-in that has changed itself, or has drawn from a global generator."""
        self._rounds += 1
        if self._rounds.bit_count() > 1 and not is_last:
            return
        self._check_generators()
        for key, plug_in in self._plug_ins.items():
            now = _contents(plug_in)
            before = self._seen.setdefault(key, now)
            if changed := sorted(n for n in now | before if now.get(n) != before.get(n)):
                raise InputError(
                    f"{key}: {type(plug_in).__name__} changes {', '.join(changed)} between "
                    "rounds. A checkpoint cannot store that change, and other runs would inherit "
                    "it; keep the value in the state of a Scheme, Scheduler or Algorithm, or use "
                    "functools.cache for a cache"
                )

    @contextmanager
    def allowing_draws(self) -> Iterator[None]:
        """Let code that is no plug-in, such as a callback, use the global generators."""
        if self._generators:
            self._check_generators()
        yield
        self._generators = self._generators and _generators()

    def _check_generators(self) -> None:
        """Refuse any draw from the global generators. otaflsim itself leaves them unchanged."""
        if not self._plug_ins:
            return
        before, self._generators = self._generators, _generators()
        if before not in ("", self._generators):
            raise InputError(
                f"{', '.join(self._plug_ins)}: a plug-in draws from torch's or numpy's global "
                "generator, so neither the seed nor a checkpoint fixes its draws; draw from the "
                "random key that it is given, as in round.key.numpy()"
            )


@contextmanager
def refusing_in_place_writes(server: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Refuse an in-place write to the server's tensors.

    Such a write would bypass the link, and would alter rounds that are already saved.
    """
    versions = {name: tensor._version for name, tensor in server.items()}
    yield
    for name in (name for name, version in versions.items() if server[name]._version != version):
        raise InputError(
            f"algorithm: changes the server's {name} in place; compute a new tensor, as in "
            "weights = weights - step, and let update return it"
        )


def _generators() -> str:
    return fingerprint([torch.get_rng_state(), np.random.get_state()])


def plug_ins(settings: Settings, key: str = "") -> Iterator[tuple[str, Settings]]:
    """Find the parts of ``settings`` that are a user's own, each with its key."""
    yield from ((key, part) for part in settings.table_holders() if not is_built_in(part))
    for name, table in inner_tables(settings):
        yield from plug_ins(table, f"{key}.{name}".lstrip("."))


def _contents(plug_in: Settings) -> dict[str, str]:
    parts = vars(plug_in) | (plug_in.__pydantic_private__ or {})
    parts.pop(HOLDER_KEYS, None)  # they are watched under their own names
    parts["its class or its module's variables"] = type(plug_in)
    contents = {}
    for name, value in parts.items():
        if not isinstance(value, Settings):
            with suppress(Opaque):
                contents[name] = fingerprint(value)
    return contents
