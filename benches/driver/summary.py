"""Medians and spreads, against the targets."""

import json
import statistics

AT_LEAST = {"speed_vs_kafka_streams": 3, "speed_vs_floor": 0.5, "text_mb_per_cpu_second": 100}
AT_MOST = {
    "memory_vs_kafka_streams": 0.33,
    "state_bytes_per_event": 768,
    "p99_ms": 250,
    "advice_p99_commit_intervals": 3,
    "bytes_per_agent": 2048,
    "cost_growth": 2,
}


def rounded(value: float) -> float:
    return round(value) if abs(value) >= 1000 else float(f"{value:.4g}")


def verdict(name: str, value: float) -> str:
    if name in AT_LEAST:
        return f"at least {AT_LEAST[name]}: {'met' if value >= AT_LEAST[name] else 'MISSED'}"
    if name in AT_MOST:
        return f"at most {AT_MOST[name]}: {'met' if value <= AT_MOST[name] else 'MISSED'}"
    return ""


def table(figures: dict[str, list[float]]) -> str:
    lines = [f"{'figure':44}{'median':>10}{'lowest':>10}{'highest':>10}{'runs':>6}  target"]
    for name, values in figures.items():
        median = statistics.median(values)
        numbers = "".join(f"{rounded(value):>10,}" for value in (median, min(values), max(values)))
        lines.append(f"{name:44}{numbers}{len(values):6}  {verdict(name, median)}".rstrip())
    return "\n".join(lines)


def json_line(figures: dict[str, list[float]]) -> str:
    return json.dumps({name: rounded(statistics.median(values)) for name, values in figures.items()})
