"""Reports an agent's context to a rotwatch daemon, and follows its advice.

`rotwatch.langchain`, `rotwatch.pydantic_ai` and `rotwatch.openai_agents` fit `Client` to a framework.
"""

from .client import Call, Client
from .prompt import Part, Usage

__all__ = ["Call", "Client", "Part", "Usage"]
