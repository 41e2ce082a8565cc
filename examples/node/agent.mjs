// An agent in Node 26, with no packages. `sandbox serve` runs its tools.
//
//   export SANDBOX_TOKEN=$(sandbox tokens create node-agent --role caller)
//   OPENAI_API_KEY=... MODEL=... node agent.mjs "What is 6 * 7?"

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const {
  SANDBOX_URL = "http://127.0.0.1:8700",
  SANDBOX_TOKEN,
  OPENAI_BASE_URL = "https://api.openai.com/v1",
  OPENAI_API_KEY,
  MODEL,
} = process.env;

async function send(url, token, body, headers = {}) {
  for (let tries = 1; ; tries++) {
    const response = await fetch(url, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json", ...headers },
      body: JSON.stringify(body),
    }).catch((error) => new Response(String(error.cause), { status: 503 }));
    if (response.ok) return response.json();
    if (response.status < 502 || tries === 5) throw new Error(`${url}: ${await response.text()}`);
    await sleep(1000 * tries);
  }
}

const sandbox = (path, ...rest) => send(`${SANDBOX_URL}/v1${path}`, SANDBOX_TOKEN, ...rest);
const model = (body) => send(`${OPENAI_BASE_URL}/chat/completions`, OPENAI_API_KEY, body);

async function execute(run, tool_calls) {
  // One key for each turn: however often the request is repeated, no tool runs twice.
  const key = { "Idempotency-Key": randomUUID() };
  for (let wait = 0; ; wait = 30) {
    const reply = await sandbox(`/runs/${run.id}/tool-calls`, { tool_calls, wait }, key);
    if (!reply.pending) return reply.messages;
    if (!wait) console.error(`Waiting for approval at ${SANDBOX_URL}`);
  }
}

const prompt = process.argv[2];
const { tools } = await sandbox("/tools");
const run = await sandbox("/runs", { prompt });
const messages = [{ role: "user", content: prompt }];

for (let turn = 0; turn < 20; turn++) {
  const { message } = (await model({ model: MODEL, messages, tools })).choices[0];
  if (!message.tool_calls?.length) {
    // As JSON, so that the terminal obeys no escape sequence from the model.
    console.log(JSON.stringify(message.content));
    process.exit(0);
  }
  messages.push(message, ...(await execute(run, message.tool_calls)));
}
throw new Error("The model has not finished after 20 turns.");
