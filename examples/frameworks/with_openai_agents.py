"""The OpenAI Agents SDK with gated tools. Needs the extra `openai-agents`.

Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL, then:

    python with_openai_agents.py "What is 17 * 23?"
"""

import os
import sys
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

from sandbox import Executor, ask_in_terminal
from sandbox.integrations.openai_agents import gated_tools

set_tracing_disabled(True)  # or the conversation is uploaded to OpenAI
model = OpenAIChatCompletionsModel(os.environ["OPENAI_MODEL"], AsyncOpenAI())

with Executor(Path(__file__).with_name("policy.yaml"), approver=ask_in_terminal) as executor:
    run = executor.start()  # one for each conversation
    agent = Agent("assistant", model=model, tools=gated_tools(executor, run))
    print(Runner.run_sync(agent, sys.argv[1]).final_output)
