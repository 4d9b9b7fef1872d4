#!/bin/sh
# Runs pi on one trial of a sweep. With SANDBOX_SLOTS, a trial that finds more than that many under way gets no slot.
set -eu
mkdir -p running
slot=$(mktemp "$PWD/running/XXXXXX")
trap 'rm "$slot"' EXIT
if [ "$(ls running | wc -l)" -gt "${SANDBOX_SLOTS:-1000}" ]; then export SANDBOX_IS_FULL=1; fi

export HOME="$REPLAY_TRIAL_DIR/home" PI_OFFLINE=1
mkdir -p "$HOME/.pi/agent"
cat > "$HOME/.pi/agent/models.json" <<JSON
{"providers": {"replay": {"baseUrl": "$OPENAI_BASE_URL", "api": "openai-completions", "apiKey": "\$OPENAI_API_KEY",
  "models": [{"id": "replay"}]}}}
JSON
cp -R repo "$REPLAY_TRIAL_DIR/repo"
cd "$REPLAY_TRIAL_DIR/repo"
pi --mode json --provider replay --model replay "$(cat "$REPLAY_PROMPT_FILE")"
