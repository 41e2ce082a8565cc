"""What the agent and each framework adapter add to a step, beyond the gate's own call.

    python benchmarks/agent_overhead.py

A step is one request to a scripted model on loopback, and one `calculator` call. Each loop runs
with an ungated tool, with a plain tool that makes the library call, and through the adapter.
For `Agent`, the first two are a hand-written loop on the SDK. The three take turns.
"""

import asyncio
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sandbox import Agent, Executor
from tests.agent.server import ModelServer, answers, call, calls, say

ROUNDS = {10: 15, 100: 3}  # by the steps of a conversation
POLICY = "version: 1\nbudget: {calls: 1000}\ntools: {calculator: allow}\n"
PROMPT = "What is 6 * 7?"


def plain_tool(run):
    """With no run, it computes nothing."""

    def calculator(expression: str) -> str:
        """Compute an expression."""
        return run.call("calculator", {"expression": expression}).content if run else "42"

    return calculator


def own_loop(executor, model):
    client, schemas = model.client(), executor.schemas()

    def converse(run, tool):
        if not tool:
            return Agent(executor, client, "m", max_steps=1000).run(PROMPT).text
        messages = [{"role": "user", "content": PROMPT}]
        while True:
            # As the agent does, so that the SDK does not walk the history in either.
            body = {"messages": messages, "tools": schemas}
            reply = client.chat.completions.create(model="m", messages=[], extra_body=body)
            message = reply.choices[0].message
            if not message.tool_calls:
                return message.content
            [asked] = message.tool_calls
            content = tool(**json.loads(asked.function.arguments))
            answer = {"role": "tool", "tool_call_id": asked.id, "content": content}
            messages += [message.to_dict(), answer]

    return converse


def openai_agents(executor, model):
    import agents

    from sandbox.integrations.openai_agents import gated_tools

    agents.set_tracing_disabled(True)
    llm, loop = agents.OpenAIChatCompletionsModel("m", model.async_client()), asyncio.Runner()

    def converse(run, tool):
        tools = [agents.function_tool(tool)] if tool else gated_tools(executor, run)
        agent = agents.Agent("a", model=llm, tools=tools)
        return loop.run(agents.Runner.run(agent, PROMPT, max_turns=1000)).final_output

    return converse


def langchain(executor, model):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from sandbox.integrations.langchain import gated_tools

    llm = ChatOpenAI(model="m", base_url=model.url, api_key="scripted-key")

    def converse(run, tool):
        agent = create_agent(llm, [tool] if tool else gated_tools(executor, run))
        return agent.invoke({"messages": [PROMPT]}, {"recursion_limit": 1000})["messages"][-1].text

    return converse


def pydantic_ai(executor, model):
    import pydantic_ai as framework
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from sandbox.integrations.pydantic_ai import gated_toolset

    llm = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=model.async_client()))
    limits, loop = framework.UsageLimits(request_limit=None), asyncio.Runner()

    def converse(run, tool):
        tools = {"tools": [tool]} if tool else {"toolsets": [gated_toolset(executor, run)]}
        return loop.run(framework.Agent(llm, **tools).run(PROMPT, usage_limits=limits)).output

    return converse


def script(steps):
    def reply(request):
        if len(told := answers(request)) < steps:
            return calls(call("calculator", expression="6*7"))
        return say(" ".join(set(told)))

    return reply


def measure(executor, model, converse, steps):
    """The median milliseconds for a step: ungated, with the library call, and adapted."""
    model.forever = script(steps)
    times = defaultdict(list)
    for _, case in product(range(ROUNDS[steps]), ("ungated", "library", "adapted")):
        run = executor.start(PROMPT)
        tool = {"ungated": plain_tool(None), "library": plain_tool(run), "adapted": None}[case]
        model.requests.clear()
        started = time.perf_counter()
        answer = converse(run, tool)
        times[case].append(1000 * (time.perf_counter() - started) / steps)
        if answer != "42":
            sys.exit(f"The {case} tool answered {answer!r}.")
    return [statistics.median(taken) for taken in times.values()]


def main():
    loops = {
        "Agent": own_loop,
        "OpenAI Agents SDK": openai_agents,
        "LangChain": langchain,
        "Pydantic AI": pydantic_ai,
    }
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {platform.python_version()}")
    print(f"{'ms a step':<18} steps  ungated  +library  adapted  adapted/+library")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        policy = Path(folder, "policy.yaml")
        policy.write_text(POLICY, encoding="utf-8")
        with Executor(policy, store=Path(folder, "store.db")) as executor, ModelServer() as model:
            for name, loop in loops.items():
                converse = loop(executor, model)
                for steps in ROUNDS:
                    ungated, library, adapted = measure(executor, model, converse, steps)
                    figures = f"{ungated:9.2f}{library:10.2f}{adapted:9.2f}{adapted / library:8.2f}"
                    print(f"{name:<18}{steps:6}{figures}", flush=True)


if __name__ == "__main__":
    main()
