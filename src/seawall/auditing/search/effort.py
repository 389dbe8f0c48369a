"""An effort is a budget and a stopping rule."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """Passes are counted for each image that is open when the allocator starts."""

    targets: int  # for each image, however many classes there are
    least_passes: int  # spent even where no break is expected
    most_passes: int
    passes_per_break: float  # between the two, the search stops once a break is expected to cost more than this
    queries: int = 0  # of a last search without gradients, on each of the nearest misses
    # The search for the nearest errors: its most rounds of restarts, and its most passes for each image.
    restarts: int = 0
    distance_passes: int = 0

    @property
    def usual_passes(self) -> int:
        """A rough figure for the progress bar."""
        return 2 * self.least_passes


EFFORTS = {
    "quick": Effort(targets=4, least_passes=18, most_passes=120, passes_per_break=1_000, distance_passes=130),
    "standard": Effort(
        targets=9, least_passes=52, most_passes=300, passes_per_break=9_000, restarts=3, distance_passes=270
    ),
    "thorough": Effort(
        targets=14,
        least_passes=400,
        most_passes=1_500,
        passes_per_break=300_000,
        queries=1_200,
        restarts=24,
        distance_passes=2_000,
    ),
}
