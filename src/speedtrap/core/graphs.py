"""A graph that Dynamo captured, as lines of Python, and a part cut out of it. Plain data, which needs no torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

# Dynamo's limit on recompiles, should each call need one.
MOST_CALLS = 8


@dataclass(frozen=True)
class Statement:
    name: str
    code: str
    reads: tuple[str, ...]
    imports: tuple[str, ...] = ()
    is_operator: bool = True
    """Reading a size, or unpacking an operator's results, is not."""
    functions: str = ""
    """The definitions of the subgraphs that it names, such as the branches of `torch.cond`."""


@dataclass
class Graph:
    inputs: list[str] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    dynamic_dimensions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For every value that is a tensor."""
    calls: list[str] = field(default_factory=list)
    """Files, each with the inputs of one call."""
    compiles: int = 1
    """How often Dynamo captured this same graph, as it does for each value of a number."""
    backend: str = ""
    compile_arguments: dict[str, str] = field(default_factory=dict)
    settings: list[str] = field(default_factory=list)
    """Lines that set what the config or the workload had changed in torch."""
    imports: list[str] = field(default_factory=list)
    """What the arguments and the settings need."""
    folders: dict[str, str] = field(default_factory=dict)
    """For each module that is neither torch's nor Python's, where it is imported from. Empty if it is installed."""
    grad_enabled: bool = False
    autocast: bool = False
    unwritable: str = ""
    """Why it cannot be written as a script, if it cannot."""

    def is_tensor(self, name: str) -> bool:
        return name in self.dynamic_dimensions

    def completed(self, names: Iterable[str]) -> tuple[str, ...]:
        """These statements, and those that make what they read and no caller could pass: tuples, sizes, modes."""
        wanted = set(names)
        for statement in reversed(self.statements):
            if statement.name in wanted:
                wanted.update(name for name in statement.reads if not self.is_tensor(name))
        return tuple(statement.name for statement in self.statements if statement.name in wanted)


class InputValues(Enum):
    """What an input holds."""

    REAL = "real"
    RANDOM = "random"
    SCALED = "scaled"
    """Random, and of the real values' order of magnitude."""


@dataclass(frozen=True)
class Cut:
    """Some of a graph's statements. A tensor that they read from the rest becomes an input."""

    graph: Graph
    kept: tuple[str, ...]
    calls: tuple[int, ...]
    gradients: bool
    dynamic: bool = True
    unreturned: tuple[str, ...] = ()
    values: InputValues = InputValues.REAL
    real: tuple[str, ...] = ()
    """The inputs that keep their real values all the same."""
    seed: int = 0
    embedded: bool = False
    """Real values are written into the source. That is slow for a whole model's, so a search leaves them out."""
    cached: bool = False
    """With Inductor's graph cache, empty at first. Otherwise that is off."""
    workload_file: str = ""
    """To import first, for the operators that it defines or what it patches. That is not part of its source."""

    @property
    def statements(self) -> list[Statement]:
        kept = set(self.kept)
        return [statement for statement in self.graph.statements if statement.name in kept]

    @property
    def operators(self) -> int:
        return sum(statement.is_operator for statement in self.statements)

    @property
    def inputs(self) -> list[str]:
        outside = {name for statement in self.statements for name in statement.reads}.difference(self.kept)
        every = [*self.graph.inputs, *(statement.name for statement in self.graph.statements)]
        return [name for name in every if name in outside]

    @property
    def outputs(self) -> list[str]:
        graph, kept = self.graph, set(self.kept)
        rest = (statement for statement in graph.statements if statement.name not in kept)
        wanted = {name for statement in rest for name in statement.reads if graph.is_tensor(name)}.union(graph.outputs)
        return [name for name in self.kept if name in wanted and name not in self.unreturned]


@dataclass(frozen=True)
class CutSource:
    """A cut as Python. It defines `function`, `COMPILE`, `CALLS` and, for gradients, `loss`."""

    text: str
    real: list[str]
    """The inputs whose real values it holds."""
    needs: list[str]
    """The modules that it imports beside torch's and Python's."""
    tolerance: float
    gradient_tolerance: float
    autocast: str
    """The arguments of `torch.autocast`, if it runs under that."""
    draws_random_numbers: bool
