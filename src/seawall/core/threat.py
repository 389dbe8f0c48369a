"""Threat models: all norm geometry lives here. Images are (batch, ...) tensors of pixels in [0, 1]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import torch
from torch import Tensor

from seawall.core.errors import InputError, look_up

Eps = float | str | Fraction

LEVELS = 255
# Room for float32 rounding: 4,000 times smaller than one 8-bit level.
TOLERANCE = 1e-6
# Of the L2 projection. A CPU stops once it has converged; a GPU takes them all, since asking would make the host wait.
NEWTON_STEPS = 12


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per row so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def lengths(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)))
    return norms


def unit(rows: Tensor) -> Tensor:
    """Scale each row to length 1, even where its squares would underflow. A zero row stays zero."""
    largest = rows.abs().amax(dim=tuple(range(1, rows.ndim)), keepdim=True)
    scaled = rows / largest.clamp_min(torch.finfo(rows.dtype).tiny)
    return scaled.div_(per_row(lengths(scaled).clamp_min(1e-12), rows))


def _home(generator: torch.Generator | None) -> torch.device | None:
    return generator.device if generator else None


def uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Noise in [-1, 1], drawn where the generator is."""
    return (
        torch.empty(like.shape, device=_home(generator))
        .uniform_(-1, 1, generator=generator)
        .to(like, non_blocking=True)
    )


@dataclass(frozen=True)
class Threat(ABC):
    """The points within `eps` of an image that are also images."""

    eps: float
    norm: ClassVar[str]

    @abstractmethod
    def distance(self, origin: Tensor, point: Tensor) -> Tensor: ...

    @abstractmethod
    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        """The nearest allowed point."""

    @abstractmethod
    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        """The steepest ascent from `point`, of norm at most 1."""

    @abstractmethod
    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A random allowed point."""

    @abstractmethod
    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        """An 8-bit image near `point`. It is allowed whenever `origin` is an 8-bit image."""

    @abstractmethod
    def whole_box(self, pixels: int) -> "Threat":
        """The threat that reaches every image of this many pixels."""

    def contains(self, origin: Tensor, point: Tensor) -> Tensor:
        """One bool per row. NaN is outside every threat."""
        is_image = ((point >= 0) & (point <= 1)).flatten(1).all(1)
        return is_image & (self.distance(origin.double(), point.double()) <= self.eps + TOLERANCE)

    def or_origin(self, origin: Tensor, point: Tensor) -> Tensor:
        """Each point that is allowed, and the origin in place of any other."""
        return torch.where(per_row(self.contains(origin, point), point), point, origin)

    def scaled(self, factor: float) -> "Threat":
        return type(self)(self.eps * factor)


class Linf(Threat):
    norm = "linf"

    def distance(self, origin: Tensor, point: Tensor) -> Tensor:
        return (point - origin).abs().flatten(1).amax(1)

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        return (point - origin).clamp_(-self.eps, self.eps).add_(origin).clamp_(0, 1)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return (origin + self.eps * uniform(origin, generator)).clamp_(0, 1)

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        reach = self.eps + TOLERANCE / 2
        lowest, highest = ((origin - reach) * LEVELS).ceil(), ((origin + reach) * LEVELS).floor()
        return (point * LEVELS).round().clamp(lowest, highest).clamp(0, LEVELS) / LEVELS

    def whole_box(self, pixels: int) -> Threat:
        return Linf(1.0)


class L2(Threat):
    norm = "l2"

    def distance(self, origin: Tensor, point: Tensor) -> Tensor:
        return lengths(point - origin)

    def project(self, origin: Tensor, point: Tensor) -> Tensor:
        # The projection is clip(origin + t * change) for the largest t <= 1 that fits. Its squared length is concave
        # in t squared, so Newton's method climbs to that t from below and every iterate is allowed.
        change = point - origin
        wanted = change.square().flatten(1)
        room = (point.clamp(0, 1) - origin).square_().flatten(1)
        budget = (self.eps * (1 - TOLERANCE)) ** 2
        t_squared = (budget / wanted.sum(1, keepdim=True).clamp_min(1e-30)).clamp_(max=1)
        for _ in range(NEWTON_STEPS):
            asked = wanted * t_squared
            spare = budget - torch.minimum(asked, room).sum(1, keepdim=True)
            if origin.is_cpu and not ((spare > 1e-5 * budget) & (t_squared < 1)).any():
                break
            slope = (room - asked).sign_().clamp_(min=0).mul_(wanted).sum(1, keepdim=True)
            t_squared = (t_squared + spare.clamp_(min=0) / slope.clamp_min(1e-30)).clamp_(max=1)
        return change.mul_(per_row(t_squared.sqrt(), change)).add_(origin).clamp_(0, 1)

    def direction(self, gradient: Tensor, point: Tensor) -> Tensor:
        # Pixels that press against the box cannot move, so they take no share of the step.
        sign = gradient.sign()
        free = (sign.clamp(min=0) - point).abs_().sign_()
        return unit(gradient * free)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        noise = torch.randn(origin.shape, generator=generator, device=_home(generator)).to(origin, non_blocking=True)
        return self.project(origin, origin + self.eps * unit(noise))

    def snap(self, origin: Tensor, point: Tensor) -> Tensor:
        def rounded(share: Tensor) -> Tensor:
            return (torch.lerp(origin, point, per_row(share, point)) * LEVELS).round_().clamp_(0, LEVELS) / LEVELS

        share = origin.new_zeros(len(origin))
        for step in 2.0 ** -torch.arange(8):
            trial = (share + step).clamp(max=1)
            share = torch.where(self.distance(origin, rounded(trial)) <= self.eps, trial, share)
        return rounded(share)

    def whole_box(self, pixels: int) -> Threat:
        return L2(pixels**0.5)


THREATS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2}


def parse_eps(eps: Eps) -> float:
    try:
        above, slash, below = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        value = float(above) / (float(below) if slash else 1)
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}.") from None
    if not 0 <= value < float("inf"):
        raise InputError(f"eps must be finite and not negative, not {eps}.")
    return value


def make_threat(norm: str, eps: Eps) -> Threat:
    threat = look_up("norm", str(norm).lower(), THREATS)(parse_eps(eps))
    if isinstance(threat, Linf) and threat.eps >= 1:
        raise InputError(
            f"An Linf eps of {threat.eps:g} allows every image, because pixels lie in [0, 1]. "
            f"Did you mean {threat.eps:g}/255?"
        )
    return threat
