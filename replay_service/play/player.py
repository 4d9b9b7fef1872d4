"""The player's loop: ask the service for a turn, carry out its actions, and bring the results to the next."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any

import httpx

from replay_service.actions import PLAYER, Action, Delegate, Feed, Read, Result, Run, Search, Start, Type, decoded
from replay_service.errors import UserError
from replay_service.play import editing
from replay_service.play.shell import FileError, Shell

_TRIES = 6
_REPLY_SECONDS = 3600  # a reply may be paced


class PlayingAgent:
    def __init__(self, shell: Shell, base_url: str, key: str) -> None:
        self._shell, self._url, self._key = shell, f"{base_url.rstrip('/')}/chat/completions", key
        self._played: set[str] = set()  # the recordings' ids
        self.turns = 0
        self.unplayed: Counter[str] = Counter()  # calls, by tool

    async def play(self) -> None:
        headers = {"authorization": f"Bearer {self._key or 'none'}", "user-agent": PLAYER}
        is_secure = self._url.startswith("https:")  # loading certificates takes longer than most trials' turns
        async with httpx.AsyncClient(headers=headers, timeout=_REPLY_SECONDS, verify=is_secure) as client:
            self._client = client
            await self._play(None)

    async def _play(self, recording: str | None) -> None:
        """Without an id, the run that the URL names, and then those of its sub-agents that no call has started."""
        results: dict[int, Any] = {}
        index, others = 0, list[str]()
        while index is not None and (
            turn := await self._ask({"recording": recording, "index": index, "results": results})
        ):
            recording, index = turn["recording"], turn["next"]
            self._played.add(turn["recording"])
            self.turns += 1
            self.unplayed.update(turn["unplayed"])
            others += turn["others"]
            for place, actions in turn["calls"]:
                result = await self.carry_out([decoded(*action) for action in actions])
                if result and place is not None:
                    results[place] = astuple(result)
        if index is None:
            for other in self._new(others):
                await self._play(other)

    def _new(self, recordings: Iterable[str]) -> Iterable[str]:
        return (recording for recording in recordings if recording not in self._played)

    async def carry_out(self, actions: Sequence[Action]) -> Result | None:
        """The actions of one call. It has the first exit code that is not 0, and ends where a file tool fails."""
        results = []
        try:
            for action in actions:
                if result := await self._do(action):
                    results.append(result)
        except FileError as error:
            return Result(1, str(error))
        if not results:
            return None
        code = next((result.code for result in results if result.code), results[-1].code)
        shows = next((result.shows for result in results if result.shows != "status"), results[-1].shows)
        return Result(code, "".join(result.output for result in results), shows)

    async def _do(self, action: Action) -> Result | None:
        shell = self._shell
        match action:
            case Run():
                result = await shell.run(action)
                return result if action.reports else None
            case Start():
                return await shell.start(action)
            case Feed():
                return await shell.feed(action)
            case Type():
                return await shell.type(action)
            case Search():
                return await shell.search(action)
            case Read():
                return Result(0, await editing.read(shell, action), "file")
            case Delegate():
                if recording := next(iter(self._new(action.recordings)), None):
                    await self._play(recording)
                return None
            case _:
                await editing.change(shell, action)
                return Result(0)

    async def _ask(self, question: dict[str, Any]) -> dict[str, Any] | None:
        """None if the service ends the run. It asks again after a fault, as an agent would."""
        body = json.dumps({"model": PLAYER, "messages": [{"role": "user", "content": json.dumps(question)}]})
        for attempt in range(_TRIES):
            await asyncio.sleep(0.25 * 2**attempt if attempt else 0)
            try:
                response = await self._client.post(
                    self._url, content=body, headers={"content-type": "application/json"}
                )
                if response.is_success:
                    turn: dict[str, Any] | None = response.json()["choices"][0]["message"].get("play")
                    if turn is None and not self.turns:
                        raise UserError("nothing was played: the URL must name a task that the replay service has")
                    return turn
            except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
                problem = repr(error)
                continue
            problem = f"{response.status_code} {response.text[:2000]}"
            if response.status_code != 429 and response.status_code < 500:
                break
        raise UserError(f"the service gave no turn: {problem}")
