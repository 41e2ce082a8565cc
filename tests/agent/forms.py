"""How the scripted server words a reply in each API, and which requests it refuses."""

import json
import re
from dataclasses import dataclass

INPUT_TOKENS, OUTPUT_TOKENS = 10, 3


@dataclass
class Message:
    """An assistant message in the chat form. `reasoning_content` is a Responses item too."""

    fields: dict
    finish: str | None


def _pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def _bad_call(call_id, function, seen):
    if not call_id or call_id in seen:
        return f"A tool call has a missing or repeated id: {call_id!r}."
    seen.add(call_id)
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", function.get("name", "")):
        return "A function's name does not match the pattern."
    try:
        if isinstance(json.loads(function["arguments"]), dict):
            return None
    except ValueError, TypeError, KeyError:
        pass
    return "A call's arguments are not a JSON object in a string."


def _bad_options(request):
    if request.get("tools") == []:
        return "'tools' is empty."
    if "tools" not in request and {"tool_choice", "parallel_tool_calls"} & set(request):
        return "An option is only allowed with 'tools'."
    if request.get("stream_options") and not request.get("stream"):
        return "'stream_options' is only allowed with 'stream'."
    return None


class Chat:
    @staticmethod
    def complaint(request):
        seen, owed = set(), []
        for message in request["messages"]:
            if message["role"] == "tool":
                if message.get("tool_call_id") not in owed:
                    return "A tool message answers no call of the message before it."
                if "image_url" in json.dumps(message["content"]):
                    return "Image URLs are only allowed for messages with role 'user'."
                owed.remove(message["tool_call_id"])
                continue
            if owed:
                break
            if message.get("tool_calls") == []:
                return "'tool_calls' is empty."
            if message.get("content") is None and not message.get("tool_calls"):
                return "A message has no content."
            for call in message.get("tool_calls") or ():
                if complaint := _bad_call(call.get("id"), call["function"], seen):
                    return complaint
                owed.append(call["id"])
        return f"No tool message answers {owed}." if owed else _bad_options(request)

    @staticmethod
    def body(message):
        choice = {"index": 0, "message": message.fields, "finish_reason": message.finish}
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "scripted"}
        return {**head, "choices": [choice], "usage": usage}

    @classmethod
    def events(cls, message, request):
        deltas = []
        for name, value in message.fields.items():
            if name == "tool_calls":
                deltas += [{name: [piece]} for piece in cls._call_pieces(value)]
            elif isinstance(value, str) and value and name != "role":
                deltas += [{name: piece} for piece in _pieces(value)]
            else:
                deltas.append({name: value})
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": message.finish})
        whole = {**cls.body(message), "object": "chat.completion.chunk"}
        events = [{**whole, "choices": [choice], "usage": None} for choice in choices]
        if (request.get("stream_options") or {}).get("include_usage"):
            events.append({**whole, "choices": []})
        return [*events, "[DONE]"]

    @staticmethod
    def _call_pieces(calls):
        for index, call in enumerate(calls):
            arguments = call["function"].get("arguments")
            if not isinstance(arguments, str):
                yield {**call, "index": index}
                continue
            yield {**call, "index": index, "function": {**call["function"], "arguments": ""}}
            for piece in _pieces(arguments):
                yield {"index": index, "function": {"arguments": piece}}


class Responses:
    @staticmethod
    def complaint(request):
        seen, owed = set(), []
        for item in request["input"]:
            if item.get("type") == "function_call":
                if complaint := _bad_call(item.get("call_id"), item, seen):
                    return complaint
                owed.append(item["call_id"])
            elif item.get("type") == "function_call_output":
                if item["call_id"] not in owed:
                    return "No tool call found for a function call output."
                owed.remove(item["call_id"])
            elif item.get("role") == "tool" or "tool_calls" in item:
                return "A chat message is in the input."
        if any("name" not in tool for tool in request.get("tools", ())):
            return "Missing required parameter: 'tools[0].name'."
        return f"No tool output found for {owed}." if owed else _bad_options(request)

    @staticmethod
    def body(message):
        fields, output, parts = message.fields, [], []
        if secret := fields.get("reasoning_content"):
            reasoning = {"id": "rs_1", "summary": [], "encrypted_content": secret}
            output.append({"type": "reasoning", **reasoning})
        if fields.get("content"):
            parts.append({"type": "output_text", "text": fields["content"], "annotations": []})
        if fields.get("refusal"):
            parts.append({"type": "refusal", "refusal": fields["refusal"]})
        if parts:
            head = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
            output.append({**head, "content": parts})
        for call in fields.get("tool_calls", ()):
            extras = {k: v for k, v in call.items() if k not in ("id", "type", "function")}
            head = {"type": "function_call", "call_id": call.get("id")}
            output.append({**head, **call["function"], **extras})
        reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(
            message.finish
        )
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": "scripted",
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": {
                "input_tokens": INPUT_TOKENS,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": OUTPUT_TOKENS,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }

    @classmethod
    def events(cls, message, request):
        body = cls.body(message)
        events = [{"type": "response.created", "response": {**body, "output": []}}]
        for kind, name in (("output_text", "content"), ("refusal", "refusal")):
            for piece in _pieces(message.fields.get(name) or ""):
                events.append({"type": f"response.{kind}.delta", "delta": piece})
        events += [{"type": "response.output_item.done", "item": item} for item in body["output"]]
        return [*events, {"type": f"response.{body['status']}", "response": body}]


class Anthropic:
    @staticmethod
    def complaint(request):
        for tool in request.get("tools", ()):
            if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["name"]):
                return "A tool's name does not match the pattern."
            if {"anyOf", "oneOf", "allOf"} & tool["input_schema"].keys():
                return "input_schema does not support oneOf, allOf, or anyOf at the top level."
        owed = []
        for message in request["messages"]:
            blocks = [] if isinstance(message["content"], str) else message["content"]
            if [block.get("tool_use_id") for block in blocks[: len(owed)]] != owed:
                return "tool_use ids were found without tool_result blocks immediately after."
            owed = [block["id"] for block in blocks if block["type"] == "tool_use"]
        return None

    @staticmethod
    def body(message):
        text, calls = message.fields["content"], message.fields.get("tool_calls", ())
        content = [{"type": "text", "text": text}] * bool(text)
        for call in calls:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            content.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        reason = {"tool_calls": "tool_use", "length": "max_tokens"}.get(message.finish, "end_turn")
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted"}
        return {**head, "content": content, "stop_reason": reason, "usage": usage}


APIS = {"/v1/chat/completions": Chat, "/v1/responses": Responses, "/v1/messages": Anthropic}
