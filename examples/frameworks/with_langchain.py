"""LangChain with gated tools. Needs the extra `langchain`, and `langchain-openai`.

Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL, then:

    python with_langchain.py "What is 17 * 23?"
"""

import os
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from sandbox import Executor, ask_in_terminal
from sandbox.integrations.langchain import gated_tools

model = ChatOpenAI(model=os.environ["OPENAI_MODEL"])

with Executor(Path(__file__).with_name("policy.yaml"), approver=ask_in_terminal) as executor:
    run = executor.start()  # one for each conversation
    agent = create_agent(model, tools=gated_tools(executor, run))
    with tracing_context(enabled=False):
        print(agent.invoke({"messages": [sys.argv[1]]})["messages"][-1].text)
