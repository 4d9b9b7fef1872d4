"""Sorts an ATIF file's steps into model calls. Converters mix in sub-agents, and older ones split a call by block."""

from collections import defaultdict
from typing import Any

from replay_service.agents import claude_code, codex
from replay_service.agents.common.values import dig
from replay_service.dialects.base import count_in, objects, text_of
from replay_service.files.records import LogFile

Step = dict[str, Any]

_SPLIT_BY_BLOCK = (claude_code.PROFILE.name, codex.PROFILE.name)
_PLACEHOLDERS = ("(no assistant text)", "(tool use)")


def results_of(step: Step) -> list[dict[str, Any]]:
    return objects(step.get("observation") or {}, "results")


def has_caption(step: Step) -> bool:
    """Whether a converter made its text up."""
    captions = [f"Executed {c.get('function_name')} {c.get('tool_call_id')}" for c in objects(step, "tool_calls")]
    return step.get("message") in (*_PLACEHOLDERS, *captions)


def chains_of(steps: list[Step], file: LogFile) -> list[list[Step]]:
    """The main agent's steps, and then those of each sub-agent."""
    main: list[Step] = []
    named: defaultdict[str, list[Step]] = defaultdict(list)
    unnamed: list[list[Step]] = []
    was_guessed = False
    for step in steps:
        if not dig(step, "extra", "is_sidechain"):
            main.append(step)
        elif agent_id := dig(step, "extra", "agent_id"):
            named[str(agent_id)].append(step)
        elif step["source"] == "agent" and (chains := _chains_before(step, unnamed)):
            was_guessed |= any(chain[0].get("message") != chains[0][0].get("message") for chain in chains)
            # A call reads from the cache about as much as the call before it sent.
            cached = count_in(step, "metrics", "cached_tokens")
            min(chains, key=lambda chain: abs(cached - _prompt_tokens(chain))).append(step)
        else:
            unnamed.append([step])
    if was_guessed:
        file.warn("sub-agents ran side by side and their steps have no `agent_id`, so token counts told them apart")
    return [main, *named.values(), *unnamed]


def _chains_before(step: Step, chains: list[list[Step]]) -> list[list[Step]]:
    """Those that `step` can continue: the one with its call's earlier blocks, else those that wait for a reply."""
    tokens = _prompt_tokens([step])
    if objects(step, "tool_calls") and (same := [c for c in chains if tokens and _prompt_tokens(c) == tokens]):
        return same[-1:]
    waiting = [chain for chain in chains if chain[-1]["source"] != "agent" or _calls_tools(chain[-1])]
    return (waiting or chains[-1:]) if tokens else chains[-1:]


def _calls_tools(step: Step) -> bool:
    is_thought = bool(step.get("reasoning_content")) and not step.get("message")
    return is_thought or bool(step.get("tool_calls")) or dig(step, "extra", "stop_reason") == "tool_use"


def _prompt_tokens(steps: list[Step]) -> int:
    """Of the last step that has any."""
    return next(filter(None, (count_in(step, "metrics", "prompt_tokens") for step in reversed(steps))), 0)


def is_codex_summary(step: Step, following: Step) -> bool:
    """It is logged as any reply is. But the model is called again with no new message, and with a shorter history."""
    are_calls = step["source"] == following["source"] == "agent" and not step.get("tool_calls")
    return are_calls and 0 < _prompt_tokens([following]) < _prompt_tokens([step])


def is_split_by_block(agent: str, steps: list[Step]) -> bool:
    return agent in _SPLIT_BY_BLOCK and not any(map(_holds_whole_call, steps))


def _holds_whole_call(step: Step) -> bool:
    calls = objects(step, "tool_calls")
    if len(calls) > 1 or dig(step, "extra", "tool_call_details"):
        return True
    return bool(calls) and bool(calls[0].get("extra") or (text_of(step.get("message")) and not has_caption(step)))


def grouped_by_call(steps: list[Step], split_by_block: bool) -> list[list[Step]]:
    """The steps of each model call. Any other step stands alone."""
    groups: list[list[Step]] = []
    for step in steps:
        if split_by_block and groups and _continues(groups[-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _continues(blocks: list[Step], step: Step) -> bool:
    if any(one["source"] != "agent" or one.get("llm_call_count") == 0 for one in (blocks[0], step)):
        return False
    if call_id := dig(step, "extra", "api_call_id"):
        return bool(call_id == dig(blocks[0], "extra", "api_call_id"))
    # A call's token counts are repeated on each of its steps, or are on the first only.
    before, now = _prompt_tokens(blocks), _prompt_tokens([step])
    if before and (now or step.get("tool_calls")):
        return now in (0, before)
    return not any(block.get("tool_calls") for block in blocks)
