"""A workload's results. The latest report of each is stored in figures.json, from which the page is rendered."""

from typing import Literal

from msgspec import Struct, field

Cell = str | float


class Table(Struct):
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def add_row(self, *cells: Cell) -> None:
        self.rows.append([format_cell(cell) for cell in cells])
        print(format_row(self.rows[-1]), flush=True)


class Comparison(Struct):
    """One metric of Wakeline and of a peer, from the same run. `goal` is the target for `lead`."""

    measure: str
    unit: str
    better: Literal["higher", "lower"]
    wakeline_value: float = field(name="ours")
    peer: str
    peer_value: float = field(name="theirs")
    goal: float

    @property
    def lead(self) -> float:
        ratio = self.wakeline_value / self.peer_value
        return ratio if self.better == "higher" else 1 / ratio


class Report(Struct):
    method: str
    machine: str
    tables: list[Table] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list, name="contests")

    def add_table(self, *columns: str) -> Table:
        self.tables.append(Table(list(columns)))
        print(f"\n{format_row(columns)}", flush=True)
        return self.tables[-1]

    def add_comparison(
        self, measure: str, unit: str, better: Literal["higher", "lower"], figures: dict[str, float], goal: float
    ) -> None:
        """Compares Wakeline's entry in `figures` with the best peer's."""
        peer_figures = {name: figure for name, figure in figures.items() if name != "Wakeline"}
        peer = (max if better == "higher" else min)(peer_figures, key=peer_figures.__getitem__)
        wakeline_value, peer_value = round(figures["Wakeline"], 3), round(peer_figures[peer], 3)
        self.comparisons.append(Comparison(measure, unit, better, wakeline_value, peer, peer_value, goal))
        print(f"{measure}: {self.comparisons[-1].lead:.2f}x beside {peer}; the goal is {goal:g}x", flush=True)


def format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if isinstance(cell, int) or abs(cell) >= 100 else f"{cell:.1f}"


def format_row(cells: list[str] | tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"
