#!/usr/bin/env python3
"""Prints the model catalog, made from the data in the genai-prices package (MIT).

pip install --upgrade genai-prices
scripts/update_catalog.py > config/catalog.json
"""

import json
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time
from importlib.metadata import version
from typing import Any

from genai_prices import types
from genai_prices.data import providers

Json = dict[str, Any]

# Each maker, and the ids of its own models. Where two list a name, the first is believed.
MAKERS = {
    "anthropic": "",
    "openai": "(?!ft:|.*\\.ft-|.*:)",
    "google": "gemini",
    "x-ai": "",
    "deepseek": "",
    "meta": "",
    "minimax": "",
    "mistral": "(?!zai)",
    "moonshotai": "",
    "zai": "",
    "zhipuai": "",
    "cohere": "",
    "perplexity": "sonar",
    "cursor": "composer",
}
# Makers whose windows come from OpenRouter. Its prices are its own, so they are left out.
ROUTED = "(amazon|bytedance-seed|deepseek|google|nvidia|openai|qwen|stepfun|tencent|xiaomi|z-ai)/[^:]*$"
# On OpenRouter, a smaller window is most often one host's cap.
LEAST_ROUTED_WINDOW = 128_000
# Open weights, which a size in the name marks, have whatever window their host gives them.
HOSTS_DIFFER = r"\db\b|-chat"
NO_CONVERSATION = "lyria|embed|rerank|tts|transcribe|translate|whisper|ocr|image|moderation|voice|banana"
# The source's windows for these are stale, or those of only one of their releases.
DOUBTFUL = {"codestral", "computer-use", "deepseek-chat", "deepseek-reasoner", "gpt-3.5-turbo-instruct"}
# From GPT-5 on, OpenAI sets this much of a large window aside for output, however little is asked for.
GPT_OUTPUT = 128_000


def spellings(match: Any) -> Iterator[str]:
    """The whole names in a match. rotwatch has its own rules for dates, prefixes and versions."""
    if isinstance(match, types.ClauseOr):
        for clause in match.or_:
            yield from spellings(clause)
    elif isinstance(match, types.ClauseEquals):
        yield match.equals


def limit(name: str, window: int) -> Json:
    """The most that a call may send, and whether the output has a limit of its own."""
    if name.startswith("gemini"):
        # The source rounds this one.
        return {"window": 1_048_576 if window == 1_000_000 else window, "input_limit": True}
    if re.match(r"gpt-([5-9]|\d\d(?!-turbo))\b", name) and window >= 400_000:
        return {"window": window - GPT_OUTPUT, "input_limit": True}
    return {"window": window}


def condition(constraint: Any) -> Json:
    def minute(moment: time) -> int:
        utc = datetime.combine(date(2000, 1, 1), moment, moment.tzinfo or UTC).astimezone(UTC)
        return utc.hour * 60 + utc.minute

    if constraint is None:
        return {}
    if isinstance(constraint, types.StartDateConstraint):
        return {"from": f"{constraint.start_date}T00:00:00Z"}
    return {"daily": [minute(constraint.start_time), minute(constraint.end_time)]}


def tiers(prices: Any) -> Iterator[Json]:
    """One set of rates for each size of prompt at which any price changes."""

    def rate(name: str, above: int, otherwise: float) -> float:
        price = vars(prices).get(f"{name}_mtok")
        if isinstance(price, types.TieredPrices):
            price = [price.base, *(tier.price for tier in price.tiers if tier.start <= above)][-1]
        return otherwise if price is None else round(float(price), 6)

    tiered = [price for price in vars(prices).values() if isinstance(price, types.TieredPrices)]
    for above in sorted({0, *(tier.start for price in tiered for tier in price.tiers)}):
        plain = rate("input", above, 0)
        write = rate("cache_write", above, plain)
        yield ({"above": above} if above else {}) | {
            "input": plain,
            "output": rate("output", above, 0),
            "cache_read": rate("cache_read", above, plain),
            "cache_write": write,
            "cache_write_1h": rate("cache_write_1h", above, write),
        }


def price_list(model: Any) -> list[Json]:
    periods = (
        model.prices if isinstance(model.prices, list) else [types.ConditionalPrice(prices=model.prices)]
    )
    rules = [condition(period.constraint) | tier for period in periods for tier in tiers(period.prices)]
    # The source has no figures both for a free model and for one whose price it doesn't know.
    return rules if any(rule["output"] for rule in rules) else []


def entries() -> Iterator[Json]:
    models = {provider.id: provider.models for provider in providers}
    for maker, own in MAKERS.items():
        for model in (model for model in models[maker] if re.match(own, model.id)):
            name = model.id.lower()
            sized = limit(name, model.context_window) if model.context_window and name not in DOUBTFUL else {}
            prices = {"prices": rules} if (rules := price_list(model)) else {}
            names = [name.removesuffix("-latest") if maker == "anthropic" else name, *spellings(model.match)]
            # The source groups names by price, and a chat model has a smaller window than its namesake.
            chats = [alias for alias in names if "-chat" in alias and "chat" not in name]
            yield {"names": [alias for alias in names if alias not in chats]} | sized | prices
            yield {"names": chats} | prices
    for model in models["openrouter"]:
        if re.match(ROUTED, model.id) and (model.context_window or 0) >= LEAST_ROUTED_WINDOW:
            name = model.id.split("/")[1]
            if not re.search(HOSTS_DIFFER, name):
                yield {"names": [name]} | limit(name, model.context_window or 0)


def main() -> None:
    lines = []
    listed: set[tuple[str, bool]] = set()
    for entry in entries():
        names = []
        for name in (name.lower().split("/")[-1] for name in entry["names"]):
            spelling = name.replace(".", "-")
            # A name is repeated only to give it the window that it lacked.
            if {(spelling, True), (spelling, "window" in entry)}.isdisjoint(listed):
                listed.add((spelling, "window" in entry))
                names.append(name)
        if names and len(entry) > 1 and not re.search(NO_CONVERSATION, names[0]):
            lines.append(json.dumps(entry | {"names": names}, separators=(",", ":")))
    print(
        f'{{"source":"genai-prices {version("genai-prices")}","models":[', ",\n".join(lines), "]}", sep="\n"
    )


if __name__ == "__main__":
    main()
