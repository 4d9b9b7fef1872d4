"""The scripted tasks as a taskset of verifiers, whose own Python imports this."""

import verifiers.v1 as vf
from scripted_tasks import TASKS

__all__ = ["SmallTaskset"]


class SmallTask(vf.Task[vf.TaskData]):
    async def setup(self, trace, runtime):
        for name, text in TASKS[self.data.id].files.items():
            await runtime.write(name, text.encode())

    @vf.reward(weight=1.0)
    async def solved(self, runtime) -> float:
        return float((await runtime.run(["sh", "-c", TASKS[self.data.id].check], {})).exit_code == 0)


class SmallTaskset(vf.Taskset[SmallTask, vf.TasksetConfig]):
    def load(self):
        return [
            SmallTask(vf.TaskData(id=name, prompt=TASKS[name].instruction), self.config.task)
            for name in ("sum", "table")
        ]
