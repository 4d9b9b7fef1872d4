"""Token ids, logprobs and reasoning counts, from a log to a client."""

import json

import pytest
from log_samples import ANSWER, TASK, assistant, atif, atif_step, completion, trace, user, write
from support import serving

from replay_service.dialects import chat, gemini, responses
from replay_service.trajectory import Message, Usage

PROMPT, IDS, LOGPROBS = [1, 2, 3], [7, 8], [-0.5, -0.25]


def logs():
    metrics = {"prompt_token_ids": PROMPT, "completion_token_ids": IDS, "logprobs": LOGPROBS}
    item = assistant(ANSWER, prompt_token_ids=PROMPT, generation_token_ids=IDS, generation_log_probs=LOGPROBS)
    response = completion(assistant(ANSWER)) | {"prompt_token_ids": PROMPT}
    response["choices"][0] |= {"token_ids": IDS, "logprobs": {"content": [{"logprob": p} for p in LOGPROBS]}}
    nodes = trace([user(TASK), assistant(ANSWER)])
    nodes["nodes"][0] |= {"token_ids": PROMPT[:2], "mask": [False, False]}
    nodes["nodes"][1] |= {"token_ids": PROMPT[2:] + IDS, "mask": [False, True, True], "logprobs": LOGPROBS}
    return {
        "atif": atif([atif_step(ANSWER, metrics=metrics)]),
        "nemo-gym": {"responses_create_params": {"input": [user(TASK)]}, "response": {"output": [item]}},
        "request log": {"messages": [user(TASK)], "response": response},
        "verifiers": nodes,
    }


@pytest.mark.parametrize("log", logs().values(), ids=logs())
def test_token_ids_and_logprobs_are_served_where_vllm_puts_them(tmp_path, log):
    with serving(write(tmp_path / "log.json", log)) as service:
        whole, stream = (
            service.chat([Message("user", TASK)]).json(),
            service.chat([Message("user", TASK)], stream=True).text,
        )
    chunks = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    for bodies in ([whole], chunks):
        choices = [choice for body in bodies for choice in body["choices"]]
        assert [id_ for body in bodies for id_ in body.get("prompt_token_ids", ())] == PROMPT
        assert [id_ for choice in choices for id_ in choice.get("token_ids", ())] == IDS
        assert [t["logprob"] for c in choices if "logprobs" in c for t in c["logprobs"]["content"]] == LOGPROBS
    assert whole["choices"][0]["message"] == assistant(ANSWER)


def test_token_ids_that_were_saved_as_text_are_numbers(run_of):
    metrics = {"completion_token_ids": ["7", 8.0], "logprobs": ["-0.5", -0.25]}
    (turn,) = run_of(atif([atif_step(ANSWER, metrics=metrics)])).turns
    assert json.dumps(turn.native["chat"]) == json.dumps({"token_ids": IDS, "logprobs": LOGPROBS})


@pytest.mark.parametrize(
    ("written", "reasoning", "total", "expected"),
    [(9, 4, 41, (9, 4)), (9, 4, 45, (13, 4)), (9, 94, 0, (103, 94)), (9, 0, 135, (103, 94)), (9, 4, 0, (9, 4))],
)
def test_reasoning_counts_once_among_the_completion_tokens(written, reasoning, total, expected):
    details = {"reasoning_tokens": reasoning}
    of_chat = {"prompt_tokens": 32, "completion_tokens": written, "completion_tokens_details": details}
    of_responses = {"input_tokens": 32, "output_tokens": written, "output_tokens_details": details}
    for api, counts in ((chat, of_chat), (responses, of_responses)):
        assert api.read_usage({**counts, "total_tokens": total}) == Usage(32, expected[0], 0, 0, expected[1])


def test_a_total_that_holds_cached_tokens_is_no_reasoning():
    usage = {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 34, "prompt_cache_hit_tokens": 20}
    assert chat.read_usage(usage).completion_tokens == 9


@pytest.mark.parametrize(("total", "expected"), [(41, 9), (45, 13)])
def test_thoughts_count_once_in_geminis_usage(total, expected):
    usage = {"promptTokenCount": 32, "candidatesTokenCount": 9, "thoughtsTokenCount": 4, "totalTokenCount": total}
    assert gemini.read_usage(usage).completion_tokens == expected
