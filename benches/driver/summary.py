"""Medians and spreads."""

import json
import statistics


def rounded(value: float) -> float:
    return round(value) if abs(value) >= 1000 else float(f"{value:.4g}")


def table(figures: dict[str, list[float]]) -> str:
    lines = [f"{'figure':44}{'median':>10}{'lowest':>10}{'highest':>10}{'runs':>6}"]
    for name, values in figures.items():
        median = statistics.median(values)
        numbers = "".join(f"{rounded(value):>10,}" for value in (median, min(values), max(values)))
        lines.append(f"{name:44}{numbers}{len(values):6}")
    return "\n".join(lines)


def json_line(figures: dict[str, list[float]]) -> str:
    return json.dumps({name: rounded(statistics.median(values)) for name, values in figures.items()})
