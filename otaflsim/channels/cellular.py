"""Sionna's system-level models of 3GPP TR 38.901, with the clients dropped in one sector."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from otaflsim.channels import backend
from otaflsim.channels.base import Grid
from otaflsim.channels.cell import Cell
from otaflsim.channels.multipath import Mobile, Paths, Request
from otaflsim.core.defaults import changed_keys
from otaflsim.core.keys import Key
from otaflsim.core.lazy import np
from otaflsim.core.settings import BadKey


class Cellular(Mobile):
    """The base class of the system-level scenarios of 3GPP TR 38.901.

    The seed fixes the clients' positions, lines of sight and large-scale parameters. Each round
    draws new rays.
    """

    max_delay_seconds: float = Field(5e-6, gt=0)
    """The longest path delay in seconds that the taps cover. Later paths are dropped, and counted
    as lost energy."""

    _has_own_path_loss: ClassVar[bool] = True
    _scenario: ClassVar[str]

    def _keywords(self, scenario: type) -> dict[str, str]:
        """Return the arguments that only this one of Sionna's scenarios takes."""
        return {}

    @property
    def _group_size(self) -> int:
        return 16

    @property
    def _has_fixed_positions(self) -> bool:
        return True

    @property
    def _max_delay(self) -> float:
        return self.max_delay_seconds

    @property
    def has_distances(self) -> bool:
        return True

    def client_distances(self, key: Key, grid: Grid) -> np.ndarray:
        size, population = self._group_size, grid.population
        groups = (range(first, first + size) for first in range(0, population, size))
        drops = [_drop(self, key.child("geometry"), clients, 1, False, 1)[1] for clients in groups]
        return np.concatenate(drops)[:population]

    def _check_own_cell(self, cell: Cell, is_absolute: bool) -> None:
        """Check that ``cell`` only places the clients, since the model gives their path loss."""
        if not is_absolute:
            problem = (
                f"{self._label} has no single gain at the cell's edge that snr_db could refer to"
            )
            raise BadKey("cell", f"{problem}; set link.power too")
        for key in sorted({"exponent", "loss_1m_db", "shadowing_db"} & set(changed_keys(cell))):
            raise BadKey(f"cell.{key}", f"{self._label} has its own path loss; remove the key")

    def _paths(self, request: Request, *, attenuated: bool = False) -> Paths:
        place = request.geometry, request.clients
        model, _ = _drop(self, *place, request.antennas, attenuated, request.client_antennas)
        return backend.one_link_each(model, request)

    def _long_term_gains(self, key: Key, grid: Grid) -> np.ndarray:
        """Measure each gain by drawing the same rays with and without path loss and shadowing."""
        geometry, gains = key.child("geometry"), []
        for first in range(0, grid.population, self._group_size):
            clients = range(first, first + self._group_size)
            request = Request(geometry, geometry.child("rays", first), clients, 1)
            attenuated = self._paths(request, attenuated=True).energies.sum(axis=-1)
            gains.append(np.sqrt(attenuated / self._paths(request).energies.sum(axis=-1)))
        return np.concatenate(gains)[: grid.population]


@lru_cache(maxsize=256)
def _drop(
    channel: Cellular,
    geometry: Key,
    clients: range,
    antennas: int,
    attenuated: bool,
    client_antennas: int = 1,
) -> tuple[Any, np.ndarray]:
    """Build a model with one independent client in each member of its batch.

    Return it with the clients' distances in metres.
    """
    sionna = backend.phy().channel
    scenario = getattr(sionna.tr38901, channel._scenario)
    model = scenario(
        carrier_frequency=channel.carrier_hz,
        ut_array=backend.line_array(client_antennas, channel.carrier_hz),
        bs_array=backend.line_array(antennas, channel.carrier_hz),
        direction="uplink",
        enable_pathloss=attenuated,
        enable_shadow_fading=attenuated,
        **channel._keywords(scenario),
        **backend.options(),
    )
    with backend.seeded(geometry.child(clients.start)):
        places, site, tilts, facing, velocities, indoors = sionna.gen_single_sector_topology(
            len(clients),
            1,
            channel._scenario.lower(),
            min_ut_velocity=channel.speed_mps,
            max_ut_velocity=channel.speed_mps,
            **backend.options(),
        )
        # The server stands at the origin.
        distances = np.linalg.norm(backend.array(places)[:, 0, :2], axis=-1)
        if cell := channel._cell:
            wanted = cell.distances(geometry, clients.stop)[clients.start :]
            places = places * backend.tensor([[[x, x, 1.0]] for x in wanted / distances])
            distances = wanted
        # A tilted antenna's polarisation mismatch would be a long-term loss that nobody undoes.
        upright, level = 0 * tilts, facing * backend.tensor([1.0, 0.0, 0.0])
        model.set_topology(places, site, upright, level, velocities, indoors)
    return model, distances


def _as_text(version: object) -> object:
    return str(version) if isinstance(version, float) else version


class Urban(Cellular):
    """The scenarios whose parameters differ between the versions of TR 38.901."""

    spec_version: Annotated[Literal["16.1", "19.2"], BeforeValidator(_as_text)] = "19.2"
    """The version of TR 38.901. Sionna releases before 2.1 have only version 16.1."""

    def _keywords(self, scenario: type) -> dict[str, str]:
        return {"o2i_model": "low", **backend.specification(scenario, self.spec_version)}


class UMi(Urban):
    """The urban microcell (UMi) of 3GPP TR 38.901, with 80% of the clients indoors."""

    _scenario: ClassVar[str] = "UMi"


class UMa(Urban):
    """The urban macrocell (UMa) of 3GPP TR 38.901, with 80% of the clients indoors."""

    _scenario: ClassVar[str] = "UMa"


class RMa(Cellular):
    """The rural macrocell (RMa) of 3GPP TR 38.901, with half of the clients indoors.

    On Sionna 2.2, the other half are in cars.
    """

    carrier_hz: float = Field(3.5e9, ge=0.5e9, le=30e9)
    """The carrier frequency in Hz."""
    max_delay_seconds: float = Field(2e-6, gt=0)
    """The longest path delay in seconds that the taps cover. Later paths are dropped, and counted
    as lost energy."""

    _scenario: ClassVar[str] = "RMa"
