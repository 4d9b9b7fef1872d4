"""The OpenHands SDK with two tools. Arguments: base URL, task, folder for the log, events before a summary."""

import sys
from pathlib import Path

from openhands.sdk import LLM, Agent, Conversation, LLMSummarizingCondenser, Tool
from openhands.tools.file_editor import FileEditorTool
from openhands.tools.terminal import TerminalTool

url, task, log, max_events = sys.argv[1:]
llm = LLM(model="openai/replay", base_url=url, api_key="dummy", num_retries=1, usage_id="agent")
summariser = llm.model_copy(update={"usage_id": "condenser"})
agent = Agent(
    llm=llm,
    tools=[Tool(name=TerminalTool.name, params={"terminal_type": "subprocess"}), Tool(name=FileEditorTool.name)],
    condenser=LLMSummarizingCondenser(llm=summariser, max_size=int(max_events), keep_first=2),
)
conversation = Conversation(agent=agent, workspace=str(Path.cwd()), persistence_dir=log, visualizer=None)
conversation.send_message(task)
conversation.run()
conversation.close()
