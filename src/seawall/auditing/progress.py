"""How far the attack on one block has come, judged by its passes."""

from seawall.models.call import PassCounter
from seawall.runtime.progress import Update

# What an image costs on top of its attacks, whether or not it stands for long.
PASSES_TO_START = 15


class BlockProgress:
    def __init__(self, update: Update, counter: PassCounter, images: int) -> None:
        self._update, self._counter, self._images, self._first_pass = update, counter, images, counter.count
        self._passes_each, self._standing, self._stage, self._done = 1.0, images, "", 0.0
        self._total = 0.0

    def expect(self, passes_each: float) -> None:
        """The protocol's estimate of the passes that a standing image will take."""
        self._passes_each = passes_each

    def expect_of_all(self, passes_each: float) -> None:
        """An estimate for every image, broken or not, which later ones do not replace."""
        self._total = passes_each * self._images

    def begin(self, stage: str, standing: int) -> None:
        self._stage, self._standing = stage, standing

    def show(self) -> None:
        expected = self._total or self._passes_each * self._standing + PASSES_TO_START * self._images
        self._done = max(self._done, min(0.97, (self._counter.count - self._first_pass) / expected))
        self.show_status(self._stage)

    def show_status(self, status: str) -> None:
        self._update(self._done, status)
