"""Converts a user's raw samples to the form that a model sees. A run folder stores the encoding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from otaflsim.core.errors import InputError, warn
from otaflsim.core.lazy import np, torch
from otaflsim.core.settings import Settings
from otaflsim.data.config import DataConfig

if TYPE_CHECKING:
    from otaflsim.data.scaling import Scaling

Kind = Literal["real", "complex", "integer"]
_VALUES_FOR_A_SPREAD = 100


class Encoding(Settings):
    """Describes one sample's shape and type, the input scaling, and the class and client names."""

    input_shape: tuple[int, ...]
    input_kind: Kind
    target_shape: tuple[int, ...]
    """The shape of one target. It is empty for a class label."""
    target_kind: Kind
    class_names: tuple[str, ...]
    """The name of each class, indexed by label. It is empty if the targets are continuous values.
    """
    clients: tuple[str, ...]
    """The names of the clients that train, by id."""
    new_clients: tuple[str, ...]
    input_names: tuple[str, ...] = ()
    """A table's input columns, in the order that the model takes; empty for other data."""
    mean: tuple[float, ...] = (0.0,)
    """The mean that is subtracted from each input channel before the division by `deviation`."""
    deviation: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, x: torch.Tensor, y: torch.Tensor, **fields: Any) -> Encoding:
        """Return the encoding of the inputs ``x`` and the targets ``y``, as the model sees them."""
        inputs = {"input_shape": tuple(x.shape[1:]), "input_kind": kind_of(x)}
        return cls(**inputs, target_shape=tuple(y.shape[1:]), target_kind=kind_of(y), **fields)

    @property
    def scaling(self) -> Scaling:
        from otaflsim.data.scaling import Scaling

        return Scaling(np.array(self.mean), np.array(self.deviation), self.input_kind == "integer")

    def blank(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return all-zero inputs and targets for ``count`` samples."""
        types = {"real": torch.float32, "complex": torch.complex64, "integer": torch.int64}
        return (
            torch.zeros(count, *self.input_shape, dtype=types[self.input_kind]),
            torch.zeros(count, *self.target_shape, dtype=types[self.target_kind]),
        )

    def inputs(self, raw: Any, config: DataConfig | None) -> torch.Tensor:
        """Rearrange and scale the inputs ``raw`` [n, ...] like the data of ``config``.

        ``config`` is None if the run's clients were given as tensors. The inputs are then used as
        they are.
        """
        from otaflsim.data.layout import channels_first

        x = _array(_by_name(raw, self.input_names), "x")
        given = f"x: has shape {list(x.shape)}"
        if x.dtype.kind not in "biufc" or not x.size or not np.isfinite(x).all():
            raise InputError(
                "x: must hold one or more samples of finite numbers; check that it is not empty "
                "and has no NaN or infinity"
            )
        if config is not None:
            try:
                x = channels_first(x, config)
            except InputError as error:
                raise InputError(f"x: {error}") from None
            if x.ndim == 2 and self.input_shape[0] == 1 and x[0].size == np.prod(self.input_shape):
                x = x.reshape(-1, *self.input_shape)  # grey images, row by row
        if x.shape[1:] != self.input_shape:
            raise InputError(
                f"{given}, which does not give samples of shape {list(self.input_shape)}; give "
                "them as the run's data had them, along the first axis even if there is only one"
            )
        if config is not None:
            scaled = self.scaling.apply(x)
            if config.scaling == "standard":
                self._check_units(x, scaled)
            return torch.from_numpy(scaled)
        wanted = self.blank(0)[0].dtype
        if not torch.can_cast((tensor := torch.from_numpy(x)).dtype, wanted):
            raise InputError(f"x: is {x.dtype}, but the run's inputs were {self.input_kind}")
        return tensor.to(torch.promote_types(tensor.dtype, wanted))

    def _check_units(self, raw: np.ndarray, scaled: np.ndarray) -> None:
        """Warn or raise if the scaled inputs' deviation is far from 1, that of the training inputs.

        Inputs that are few or blank show no scale, and pass.
        """
        spread = float(scaled.std(dtype=np.float64))
        if scaled.size < _VALUES_FOR_A_SPREAD or spread <= 1e-6 or 1 / 50 < spread < 50:
            return
        problem = f"x: varies {spread:.2g} times as much as the run's training inputs"
        is_image = raw.ndim == 4 and raw.min() >= 0
        if is_image and raw.max() <= 1 < min(self.mean) and max(self.mean) <= 255:
            raise InputError(f"{problem}; give pixels from 0 to 255, as the data stored them")
        if is_image and max(*self.mean, *self.deviation) <= 1 < raw.max() <= 255:
            raise InputError(f"{problem}; give pixels from 0 to 1, as the data stored them")
        warn(f"{problem}; check that it is in the units of the data as stored")

    def targets(self, raw: Any) -> torch.Tensor:
        """Convert the targets ``raw`` [n, ...] to values, or to the numbers of their classes."""
        from otaflsim.data.labels import match_classes
        from otaflsim.data.targets import as_values

        y = _array(raw, "y")
        try:
            if self.class_names:
                return torch.from_numpy(match_classes(y, self.class_names))
            values = torch.from_numpy(as_values(y))
        except InputError as error:
            raise InputError(f"y: {error}") from None
        is_complex = self.target_kind == "complex"
        if values.shape[1:] != self.target_shape or values.is_complex() != is_complex:
            raise InputError(
                f"y: is {y.dtype} of shape {list(y.shape)}; give {self.target_kind} targets of "
                f"shape {list(self.target_shape)} for each sample"
            )
        return values.long() if self.target_kind == "integer" and y.dtype.kind != "f" else values


def kind_of(tensor: torch.Tensor) -> Kind:
    return "complex" if tensor.is_complex() else "real" if tensor.is_floating_point() else "integer"


def _by_name(raw: Any, names: tuple[str, ...]) -> Any:
    """Select the columns ``names``, in that order, of a DataFrame with a header.

    Any other input is returned unchanged.
    """
    header = {c.strip(): c for c in getattr(raw, "columns", ()) if isinstance(c, str)}
    if not (names and header):
        return raw
    for missing in (name for name in names if name not in header):
        known = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
        raise InputError(
            f"x: has no column {missing!r}; add it, or give an array of {known} in that order"
        )
    return raw[[header[name] for name in names]]


def _array(value: Any, name: str) -> np.ndarray:
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return np.array(array, ndmin=1, order="C")
    except (TypeError, ValueError):
        raise InputError(f"{name}: is not one array; give a numpy array or a tensor") from None
