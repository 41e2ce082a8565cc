"""Pydantic AI with gated tools. Needs the extra `pydantic-ai`.

Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL, then:

    python with_pydantic_ai.py "What is 17 * 23?"
"""

import os
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel

from sandbox import Executor, ask_in_terminal
from sandbox.integrations.pydantic_ai import gated_toolset

model = OpenAIChatModel(os.environ["OPENAI_MODEL"])

with Executor(Path(__file__).with_name("policy.yaml"), approver=ask_in_terminal) as executor:
    run = executor.start()  # one for each conversation
    agent = Agent(model, toolsets=[gated_toolset(executor, run)])
    print(agent.run_sync(sys.argv[1]).output)
