"""What each official SDK makes of a reply, as plain values."""

import warnings
from contextlib import ExitStack

import anthropic
import openai
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState

_ADDED_BY_STREAM_HELPERS = {"parsed", "parsed_arguments", "parsed_output", "output_parsed", "sdk_http_response"}


class Sdks(ExitStack):
    def __init__(self, url):
        super().__init__()
        self.openai = self.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0))
        self.anthropic = self.enter_context(anthropic.Anthropic(base_url=url, api_key="k", max_retries=0))
        self._url, self._google = url, None

    @property
    def google(self):
        self._google = self._google or self.enter_context(
            genai.Client(api_key="k", http_options={"base_url": self._url})
        )
        return self._google

    def read(self, api, prompt, stream):
        """The whole reply, and the events in it that the SDK has no type for."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of values that the SDK does not know
            reply, events = getattr(self, f"_{api}")(prompt, stream)
            unknown = [event for event in map(_plain, events) if "novel" in event.get("type", "")]
            return _plain(reply), [{**event, "sequence_number": None} for event in unknown]

    def _chat(self, prompt, stream):
        ask = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
        if not stream:
            return self.openai.chat.completions.create(**ask), []
        state = ChatCompletionStreamState()
        for chunk in self.openai.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        whole = _plain(state.current_completion_snapshot)
        for choice in whole["choices"]:
            for call in choice["message"].get("tool_calls", ()):
                del call["index"]
        return whole, []

    def _responses(self, prompt, stream):
        if not stream:
            return self.openai.responses.create(model="m", input=prompt), []
        with self.openai.responses.stream(model="m", input=prompt) as reply:
            events = list(reply)
        written = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert written == events[-1].response.output_text
        return events[-1].response, events

    def _messages(self, prompt, stream):
        ask = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
        if not stream:
            return self.anthropic.messages.create(**ask), []
        with self.anthropic.messages.stream(**ask) as reply:
            return reply.get_final_message(), []

    def _gemini(self, prompt, stream):
        """This SDK leaves it to its user to join the chunks."""
        models = self.google.models
        ask = {"model": "m", "contents": prompt}
        whole, candidate, parts = {}, {}, []
        for chunk in map(_plain, models.generate_content_stream(**ask) if stream else [models.generate_content(**ask)]):
            whole |= chunk
            candidate |= (piece := chunk.get("candidates", [{}])[0])
            for part in piece.get("content", {}).get("parts", ()):
                last = parts[-1] if parts else {}
                if "text" in last and "text" in part and last.get("thought") == part.get("thought"):
                    last |= {**part, "text": last["text"] + part["text"]}
                else:
                    parts.append(part)
        return {**whole, "candidates": [{**candidate, "content": parts}]}, []


def _plain(value):
    if hasattr(value, "model_dump"):
        value = value.model_dump(warnings=False)
    if isinstance(value, dict):
        return {k: _plain(v) for k, v in value.items() if v is not None and k not in _ADDED_BY_STREAM_HELPERS}
    return list(map(_plain, value)) if isinstance(value, list) else value
