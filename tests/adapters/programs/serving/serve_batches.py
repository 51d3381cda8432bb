"""Requests wait in a queue, and one task hands them to a PyTorch model in batches, on another thread."""

import asyncio
import json

import torch

from tests.adapters.programs.marks import component, marked

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).eval()


@component
@torch.inference_mode()
def run_batch(numbers):
    return model(torch.tensor(numbers)[:, None])[:, 0].tolist()


class Batcher:
    def __init__(self):
        self.queue, self.task, self.batches = asyncio.Queue(), None, 0

    async def submit(self, number):
        self.task = self.task or asyncio.create_task(self.work())  # The first request starts it.
        answer = asyncio.get_running_loop().create_future()
        await self.queue.put((number, answer))
        return await answer

    async def work(self):
        while True:
            numbers, answers = zip(*[await self.queue.get() for _ in range(4)], strict=True)
            results = await asyncio.get_running_loop().run_in_executor(None, run_batch, list(numbers))
            self.batches += 1
            for answer, result in zip(answers, results, strict=True):
                answer.set_result(result)


@component
async def handle(batcher, number):
    return await batcher.submit(number / 10)


async def main():
    batcher, answers = Batcher(), []
    for wave in range(5):
        answers += await asyncio.gather(*(handle(batcher, wave + each) for each in range(8)))
        await asyncio.sleep(0.2)
    calls = {"handle": len(answers), "run_batch": batcher.batches} if marked else {}
    print(json.dumps({"steps": {"predict": batcher.batches}, "calls": calls, "result": answers}))


asyncio.run(main())
