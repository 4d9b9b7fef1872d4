"""Seeded replies in each API, whole and streamed, with fields, items and events that no release knows."""

import json
import random

from upstreams import SSE, Answer

_WORDS = ["the", " quick", " fox", "\n", " é", " 🛠", "\u2028", ' "x"', " \\", " data:", "  "]


class Provider:
    """Each method gives one reply as its body and its events. Every unknown value holds a mark of its own."""

    def __init__(self, seed):
        self._random, self._marks = random.Random(seed), 0
        self.kinds = ["reasoning"] * (seed % 2) + self._random.sample(["text", "call", "novel", "call"], 3)

    def answer(self, api, stream):
        body, events = getattr(self, api)()
        if not stream:
            return Answer([json.dumps(body).encode()])
        chunks = [(f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events]
        return Answer([chunk.encode() for chunk in chunks + ["data: [DONE]\n\n"] * (api == "chat")], headers=SSE)

    def _novel(self):
        self._marks += 1
        mark = f"mark{self._marks}."
        value = self._random.choice([mark, [mark, 0.5], {"deep": {"is": mark, "big": 2**70, "no": False}}])
        return {f"novel_{self._marks}": value}

    def _perhaps(self):
        return self._novel() if self._random.random() < 0.5 else {}

    def _pieces(self):
        """Some are one token, and some several."""
        draw = self._random
        return ["".join(draw.choices(_WORDS, k=draw.randint(1, 4))) for _ in range(draw.randint(1, 4))]

    def _arguments(self):
        text = json.dumps({"command": "".join(self._pieces())})
        middle = self._random.randrange(1, len(text))
        return [text[:middle], text[middle:]]

    def chat(self):
        envelope = {"id": "chatcmpl-1", "created": 1, "model": "m", **self._perhaps()}
        message = {"role": "assistant", **self._perhaps()}
        deltas = [dict(message)]
        for kind in self.kinds:
            if kind == "call":
                calls, pieces = message.setdefault("tool_calls", []), self._arguments()
                index, call = len(calls), {"id": f"c{len(calls)}", "type": "function", **self._perhaps()}
                calls.append({**call, "function": {"name": "bash", "arguments": "".join(pieces)}})
                deltas.append({"tool_calls": [{"index": index, **call, "function": {"name": "bash", "arguments": ""}}]})
                deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
            elif kind == "novel":
                deltas[-1] |= (novel := self._novel())
                message |= novel
            else:
                field, pieces = "content" if kind == "text" else "reasoning", self._pieces()
                message[field] = "".join(pieces)
                deltas += [{field: piece} for piece in pieces]
        choice = {"index": 0, **self._perhaps()}
        reason = self._random.choice(["stop", "tool_calls", "abort", "novel_reason"])
        usage = {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14, **self._perhaps()}
        choices = [{**({"index": 0} if n else choice), "delta": delta} for n, delta in enumerate(deltas)]
        chunks = [{"choices": [c]} for c in [*choices, {"index": 0, "delta": {}, "finish_reason": reason}]]
        body = {"choices": [{**choice, "message": message, "finish_reason": reason}], "usage": usage}
        return {**envelope, "object": "chat.completion", **body}, [
            {**envelope, "object": "chat.completion.chunk", **c} for c in [*chunks, {"choices": [], "usage": usage}]
        ]

    def responses(self):
        opened = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "output": [], **self._perhaps()}
        events, output = [("created", {"response": {**opened, "status": "in_progress"}})], []
        for index, kind in enumerate(self.kinds):
            item, place = {"id": f"i{index}", **self._perhaps()}, {"item_id": f"i{index}", "output_index": index}
            if kind == "text":
                pieces, place = self._pieces(), {**place, "content_index": 0}
                part = {"type": "output_text", "text": "", "annotations": [], **self._perhaps()}
                item |= {"type": "message", "role": "assistant", "content": []}
                inner = [("content_part.added", {"part": part})]
                inner += [("output_text.delta", {"delta": p, "logprobs": [], **self._perhaps()}) for p in pieces]
                done = {**item, "content": [{**part, "text": "".join(pieces)}]}
            elif kind == "call":
                pieces = self._arguments()
                item |= {"type": "function_call", "call_id": f"c{index}", "name": "bash", "arguments": ""}
                inner = [("function_call_arguments.delta", {"delta": piece}) for piece in pieces]
                done = {**item, "arguments": "".join(pieces)}
            elif kind == "reasoning":
                item |= {"type": "reasoning", "summary": []}
                inner, done = [], {**item, "encrypted_content": "sealed"}
            else:
                item["type"] = "novel_call"
                inner, done = [("novel_call.progress", self._novel())], {**item, **self._novel()}
            events.append(("output_item.added", {"output_index": index, "item": item}))
            events += [(name, {**place, **fields}) for name, fields in inner]
            events.append(("output_item.done", {"output_index": index, "item": done}))
            output.append(done)
        usage = {"input_tokens": 9, "output_tokens": 5, "total_tokens": 14, **self._perhaps()}
        body = {**opened, "status": "completed", "output": output, "usage": usage}
        events.append(("completed", {"response": body}))
        return body, [{"type": f"response.{name}", "sequence_number": n, **f} for n, (name, f) in enumerate(events)]

    def messages(self):
        usage = {"input_tokens": 9, "output_tokens": 0, **self._perhaps()}
        opened = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", **self._perhaps()}
        events, content = [{"type": "message_start", "message": {**opened, "content": [], "usage": usage}}], []
        for index, kind in enumerate(self.kinds):
            block, pieces = self._perhaps(), self._arguments() if kind == "call" else self._pieces()
            if kind == "text":
                block |= {"type": "text", "text": ""}
                deltas, rest = [{"type": "text_delta", "text": p} for p in pieces], {"text": "".join(pieces)}
            elif kind == "call":
                block |= {"type": "tool_use", "id": f"c{index}", "name": "bash", "input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
                rest = {"input": json.loads("".join(pieces))}
            elif kind == "reasoning":
                block |= {"type": "thinking", "thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces]
                deltas.append({"type": "signature_delta", "signature": "sealed"})
                rest = {"thinking": "".join(pieces), "signature": "sealed"}
            else:
                block, deltas, rest = {"type": "novel_block", **self._novel()}, [], {}
                events.append({"type": "novel_event", **self._novel()})
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": d, **self._perhaps()} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
            content.append(block | rest)
        ending = {"stop_reason": self._random.choice(["tool_use", "pause_turn", "novel_reason"]), "stop_sequence": None}
        events += [{"type": "message_delta", "delta": ending, "usage": {"output_tokens": 5}}, {"type": "message_stop"}]
        return {**opened, "content": content, **ending, "usage": {**usage, "output_tokens": 5}}, events

    def gemini(self):
        envelope, parts, streamed = {"modelVersion": "m-001", "responseId": "r1", **self._perhaps()}, [], []
        for kind in self.kinds:
            if kind in ("text", "reasoning"):
                pieces, flag = self._pieces(), {"thought": True} if kind == "reasoning" else {}
                streamed += [{"text": piece, **flag} for piece in pieces]
                streamed[-1] |= self._perhaps()
                parts.append({**streamed[-1], "text": "".join(pieces)})
            else:
                call = {"functionCall": {"name": "bash", "args": json.loads("".join(self._arguments()))}}
                parts.append(
                    {**call, "thoughtSignature": "c2lnbg==", **self._perhaps()} if kind == "call" else self._novel()
                )
                streamed.append(parts[-1])
        ending = {"finishReason": self._random.choice(["STOP", "MAX_TOKENS", "NOVEL_REASON"]), **self._perhaps()}
        usage = {"usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 5, **self._perhaps()}}

        def chunk(parts, is_last):
            candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **(ending if is_last else {})}
            return {"candidates": [candidate], **envelope, **(usage if is_last else {})}

        return chunk(parts, True), [chunk([part], part is streamed[-1]) for part in streamed]
