import os
import sys

from dotenv import load_dotenv
from openai import OpenAI

from sandbox import Executor, Tool

load_dotenv()
client = OpenAI(api_key=os.getenv("OPENAI_API_KEY"))


def calculate(expression):
    return str(eval(expression))


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "calculate",
            "description": "Evaluate a Python expression.",
            "parameters": {
                "type": "object",
                "properties": {"expression": {"type": "string", "description": "Such as 2 + 2."}},
                "required": ["expression"],
            },
        },
    }
]
TOOL_FUNCTIONS = {"calculate": calculate}

prompt = sys.argv[1]
messages = [{"role": "user", "content": prompt}]
run = Executor("policy.yaml", Tool.from_openai(TOOLS, TOOL_FUNCTIONS)).start(prompt)
while True:
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS)
    message = reply.choices[0].message
    messages.append(message)
    if not message.tool_calls:
        break
    messages += run.execute(message.tool_calls)
print(message.content)
