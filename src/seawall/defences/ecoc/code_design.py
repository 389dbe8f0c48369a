"""The default code designer: a linear code to start from, then a tabu search that raises one distance at a time."""

import itertools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seawall.defences.ecoc.codes import check_size, distances, distinct_columns, plotkin_bound

Matrix = NDArray[np.float32]

# The search is bounded in moves and not in seconds, so that a seed gives the same code on every machine.
MOST_MOVES = 12_000
MOST_ENTRIES_VISITED = 60_000_000


def design_code(classes: int, bits: int, seed: int = 0) -> Tensor:
    """A (classes, bits) tensor of -1 and +1, with rows far apart and then columns far apart.

    A column is repeated only when every way to split the classes is already in use.

    Args:
        classes: The number of rows, one for each class.
        bits: The number of columns, one for each binary classifier.
        seed: The seed of the search. It gives the same code on every machine.
    """
    check_size(classes, bits)
    classes, bits = int(classes), int(bits)
    random = np.random.default_rng(seed % 2**64)
    repeats, rest = divmod(bits, distinct_columns(classes))
    parts = [_every_split(classes)] * repeats if repeats else []
    if rest:
        parts.append(_improve(_start(classes, rest, random), random))
    return torch.from_numpy(np.concatenate(parts, axis=1))


def _binary(numbers: NDArray[np.int64], digits: int) -> NDArray[np.int64]:
    return (numbers[:, None] >> np.arange(digits)) & 1


def _signs(digits: NDArray[np.int64]) -> Matrix:
    return (1 - 2 * digits).astype(np.float32)


def _every_split(classes: int) -> Matrix:
    return _signs(_binary(np.arange(1, distinct_columns(classes) + 1), classes).T)


def _start(classes: int, bits: int, random: np.random.Generator) -> Matrix:
    """A linear code with few light words, topped up with random columns. No column is constant or repeated."""
    digits = math.ceil(math.log2(classes))
    messages = _binary(np.arange(2**digits), digits).astype(np.float32)
    chosen = (2 ** np.arange(digits))[:bits]

    def encode(parities: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(messages @ messages[parities].T, np.int64) & 1

    weights = encode(chosen).sum(1)
    spare = np.setdiff1d(np.arange(1, 2**digits), chosen)
    while len(chosen) < bits and len(spare):
        offers = random.permutation(spare)[: max(8, 2**24 // 2**digits // bits)]
        columns = encode(offers)
        best = (4.0 ** (weights[1:].min() - weights[1:]) @ columns[1:]).argmax()
        weights += columns[:, best]
        chosen, spare = np.append(chosen, offers[best]), spare[spare != offers[best]]

    splits = dict.fromkeys(map(tuple, encode(chosen)[:classes].T))
    while len(splits) < bits:
        if any(split := (0, *random.integers(2, size=classes - 1))):
            splits[split] = None
    return _signs(np.array(list(splits)).T)


def _improve(code: Matrix, random: np.random.Generator) -> Matrix:
    classes, bits = code.shape
    moves = min(MOST_MOVES, MOST_ENTRIES_VISITED // code.size)
    for raising_rows in True, False:
        left = moves
        while left > 0:
            reached = distances(torch.from_numpy(code))
            rows, columns = reached.rows, min(reached.columns, reached.complements)
            wanted = (rows + 1, 1) if raising_rows else (rows, columns + 1)
            if wanted[0] > plotkin_bound(classes, bits) or wanted[1] > classes // 2:
                break
            found, used = _search(code.copy(), *wanted, left, random)
            if found is None:
                break
            # Setting a search up costs about as much as a move for each row or column.
            code, left = found, left - used - max(classes, bits) // 4
    return code


class _Crowding:
    """A penalty on pairs of vectors that are too close, and what flipping each entry would do to it."""

    def __init__(self, vectors: Matrix, distance: int, complements: bool) -> None:
        self.vectors = vectors
        self.length = vectors.shape[1]
        products = np.arange(-self.length - 2, self.length + 3)
        shortfall = np.maximum(0, distance - (self.length - (abs(products) if complements else products)) / 2)
        penalty = (shortfall**2).astype(np.float32)
        # A flip moves each inner product by 2, up or down. These are the mean and half the difference of the outcomes.
        self.penalty = penalty[2:-2]
        self.mean = (penalty[:-4] + penalty[4:]) / 2 - self.penalty
        self.slope = (penalty[:-4] - penalty[4:]) / 2
        self.total = 0.0
        self.means = np.zeros(len(vectors), np.float32)
        self.slopes = np.zeros_like(vectors)
        for index in range(len(vectors)):
            penalties, means, slopes = self._against_others(index)
            self.total += float(penalties.sum()) / 2
            self.means[index], self.slopes[index] = means.sum(), slopes @ vectors

    def _against_others(self, index: int) -> list[Matrix]:
        products = (self.vectors @ self.vectors[index]).astype(np.intp) + self.length
        terms = [table[products] for table in (self.penalty, self.mean, self.slope)]
        for term in terms:
            term[index] = 0
        return terms

    def changes(self) -> Matrix:
        return self.means[:, None] + self.vectors * self.slopes

    def count(self, index: int, sign: int) -> None:
        """Take one vector's pairs out of the sums before it changes, or put them back after."""
        penalties, means, slopes = self._against_others(index)
        self.total += sign * float(penalties.sum())
        self.means += sign * means
        self.slopes += (sign * slopes)[:, None] * self.vectors[index]
        self.means[index], self.slopes[index] = means.sum(), slopes @ self.vectors


def _search(
    code: Matrix, row_distance: int, column_distance: int, moves: int, random: np.random.Generator
) -> tuple[Matrix | None, int]:
    """Flip entries until both distances hold. Returns the code, if one was found, and the moves used."""
    rows, columns = _Crowding(code, row_distance, False), _Crowding(code.T, column_distance, True)
    frozen_until = np.zeros(code.shape, int)
    for move in itertools.count():
        if rows.total + columns.total == 0 or move == moves:
            break
        makes_constant = code * code.sum(0) == 2 - len(code)
        changes = rows.changes() + columns.changes().T + random.random(code.shape, np.float32) / 2
        changes[frozen_until > move] += 1e6
        changes[makes_constant] = np.inf
        row, column = divmod(int(changes.argmin()), code.shape[1])
        if makes_constant[row, column]:
            break
        rows.count(row, -1)
        columns.count(column, -1)
        code[row, column] *= -1
        rows.count(row, 1)
        columns.count(column, 1)
        frozen_until[row, column] = move + random.integers(3, 12)
    return (code if rows.total + columns.total == 0 else None), move
