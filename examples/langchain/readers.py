"""Runs LangChain agents that each read more log than fits their window.

Example: python readers.py --agents 8
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import scripted_model
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from rotwatch.langchain import Rotwatch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--url", default="http://127.0.0.1:7411", help="the rotwatch daemon")
    parser.add_argument("--timeout", type=float, default=2, help="the longest wait for it, in seconds")
    options = parser.parse_args()

    model = ChatOpenAI(model="scripted", base_url=scripted_model.start(), api_key=lambda: "unused")
    rotwatch = Rotwatch(
        "log-reader", url=options.url, timeout=options.timeout, context_window=scripted_model.WINDOW
    )
    agent = create_agent(
        model, [scripted_model.read_log], system_prompt="You investigate outages.", middleware=[rotwatch]
    )

    def investigate(thread: str) -> str:
        task = HumanMessage("Read the log and find the cause.")
        try:
            agent.invoke({"messages": [task]}, {"configurable": {"thread_id": thread}})
        except ContextOverflowError:
            rotwatch.end(thread, "failure")
            return f"{thread} overflowed"
        rotwatch.end(thread, "success")
        return f"{thread} finished"

    with ThreadPoolExecutor(options.agents) as pool:
        for line in pool.map(investigate, (f"outage-{number}" for number in range(options.agents))):
            print(line)


if __name__ == "__main__":
    main()
