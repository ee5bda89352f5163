"""What a run found: its tables, and its JSON file."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

SPEED = "tokens/s"  # the one unit in which more is better
_FORMAT = 1


@dataclass(frozen=True)
class Comparison:
    """Each round's figure, ours and one peer's in its best setting."""

    work: str
    unit: str
    ours: list[float]
    peer: str
    setting: str
    theirs: list[float]
    target: float | None  # for the ratio

    @property
    def ratios(self) -> list[float]:
        # A slow peer runs only the first rounds.
        return [mine / other for mine, other in zip(self.ours, self.theirs, strict=False)]

    def cells(self) -> list[str]:
        ratio = statistics.median(self.ratios)
        return [
            self.work,
            f"{rounded(statistics.median(self.ours))} {self.unit}",
            ", ".join(filter(None, (self.peer, self.setting))),
            rounded(statistics.median(self.theirs)),
            f"{ratio:.2f}x",
            f"{min(self.ratios):.2f} to {max(self.ratios):.2f}",
            _verdict(ratio, self.target, "x", more_is_better=self.unit == SPEED),
        ]


@dataclass(frozen=True)
class Figure:
    """A cost that is measured with no peer beside it."""

    work: str
    value: float
    unit: str
    limit: float | None = None

    def cells(self) -> list[str]:
        verdict = _verdict(self.value, self.limit, f" {self.unit}", more_is_better=False)
        return [self.work, f"{rounded(self.value)} {self.unit}", verdict]


@dataclass
class Results:
    conditions: dict[str, str]
    comparisons: dict[str, list[Comparison]] = field(default_factory=dict)  # by row
    figures: list[Figure] = field(default_factory=list)

    def add(self, row: str, result: Comparison | Figure) -> None:
        if isinstance(result, Figure):
            self.figures.append(result)
        else:
            self.comparisons.setdefault(row, []).append(result)

    def markdown(self) -> str:
        compared = [each.cells() for row in self.comparisons.values() for each in row]
        parts = (
            "\n".join(f"- {name}: {value}" for name, value in self.conditions.items()),
            _table(["Work", "Dunnock", "Against", "Its", "Ratio", "Range", "Target"], compared),
            _table(["Measure", "Value", "Target"], [each.cells() for each in self.figures]),
        )
        return "\n\n".join(filter(None, parts))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot read results from {path}: {error}") from None
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise SystemExit(f"{path} is not a file that --save writes.")
        comparisons = {
            row: [Comparison(**each) for each in found]
            for row, found in saved["comparisons"].items()
        }
        return cls(saved["conditions"], comparisons, [Figure(**each) for each in saved["figures"]])


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(value: float, target: float | None, unit: str, *, more_is_better: bool) -> str:
    if target is None:
        return ""
    bound, is_met = ("least", value >= target) if more_is_better else ("most", value <= target)
    return f"at {bound} {target:,g}{unit}: {'met' if is_met else 'missed'}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    if not any(row[-1] for row in rows):  # none has a target
        header, rows = header[:-1], [row[:-1] for row in rows]
    title, *lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([title, "|---" * len(header) + "|", *lines])
