"""Read molecules from extended XYZ files, and join them into padded graphs."""

import dataclasses
import gzip
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxtrain as jt

ELEMENTS = "HCO"
MOST_ATOMS = 9  # in one molecule


class Molecule(NamedTuple):
    name: str
    elements: np.ndarray  # indices into ELEMENTS
    positions: np.ndarray  # in Å
    forces: np.ndarray  # in eV/Å
    energy: float  # in eV


def read_molecules(path: Path) -> list[Molecule]:
    molecules = []
    with gzip.open(path, "rt") as lines:
        for count in lines:
            header = dict(re.findall(r"(\w+)=(\S+)", next(lines)))
            table = np.array([next(lines).split() for _ in range(int(count))])
            elements = np.array([ELEMENTS.index(symbol) for symbol in table[:, 0]])
            positions, forces = np.hsplit(table[:, 1:7].astype(float), 2)
            energy = float(header["energy"])
            molecules.append(Molecule(header["config_type"], elements, positions, forces, energy))
    return molecules


def atomic_energies(molecules: Sequence[Molecule]) -> np.ndarray:
    """Each element's share of the energy, which is too large to be left in for float32."""
    counts = [np.bincount(each.elements, minlength=len(ELEMENTS)) for each in molecules]
    return np.linalg.lstsq(counts, [each.energy for each in molecules])[0]


def graph(molecules: Sequence[Molecule], size: int, offsets: np.ndarray) -> Any:
    """One graph with room for ``size`` molecules. Each atom lists the others in its molecule."""
    atoms = size * MOST_ATOMS
    x = {
        "positions": np.zeros((atoms, 3), np.float32),
        "elements": np.zeros(atoms, np.int32),
        "neighbours": np.full((atoms, MOST_ATOMS - 1), -1, np.int32),
        "members": np.zeros((size, atoms), np.float32),
    }
    forces = np.full((atoms, 3), np.nan, np.float32)
    energies = np.full(size, np.nan, np.float32)
    first = 0
    for number, each in enumerate(molecules):
        count = len(each.elements)
        own = slice(first, first + count)
        others = (np.arange(count)[:, None] + np.arange(1, count)) % count
        x["positions"][own], x["elements"][own] = each.positions, each.elements
        x["neighbours"][own, : count - 1] = first + others
        x["members"][number, own] = 1
        forces[own] = each.forces
        energies[number] = each.energy - offsets[each.elements].sum()
        first += count
    return jt.whole({"x": x, "y": {"energy": energies, "forces": forces}})


@dataclasses.dataclass
class Graphs:
    """A stream of graphs of ``size`` molecules, which with ``rng`` is shuffled in every pass."""

    molecules: Sequence[Molecule]
    size: int
    offsets: np.ndarray
    rng: np.random.Generator | None = None

    def __len__(self) -> int:
        return -(-len(self.molecules) // self.size)

    def __iter__(self) -> Iterator[Any]:
        count = len(self.molecules)
        order = np.arange(count) if self.rng is None else self.rng.permutation(count)
        for first in range(0, count, self.size):
            chosen = [self.molecules[index] for index in order[first : first + self.size]]
            yield graph(chosen, self.size, self.offsets)
