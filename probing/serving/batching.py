"""Requests that arrive while the model is busy share its next forward pass."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

MOST_WAITING = 256
FULL_BATCH = 512


class Batcher(Generic[Item, Answer]):
    """Calls `work`, which gives an answer for each item, on one thread. A lone request waits for no company."""

    def __init__(self, work: Callable[[list[Item]], list[Answer]]) -> None:
        self._work = work
        self._waiting: asyncio.Queue[tuple[list[Item], asyncio.Future]] = asyncio.Queue(MOST_WAITING)

    async def submit(self, items: list[Item]) -> list[Answer]:
        """The items' answers. Raises `asyncio.QueueFull` when too many requests wait."""
        answers = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((items, answers))
        return await answers

    async def run(self) -> None:
        """Answer requests until cancelled."""
        with ThreadPoolExecutor(1) as thread:
            while True:
                batch = [await self._waiting.get()]
                while not self._waiting.empty() and sum(len(items) for items, _ in batch) < FULL_BATCH:
                    batch.append(self._waiting.get_nowait())
                await self._answer(batch, thread)

    async def _answer(self, batch: list[tuple[list[Item], asyncio.Future]], thread: ThreadPoolExecutor) -> None:
        together = [item for items, _ in batch for item in items]
        try:
            answers = iter(await asyncio.get_running_loop().run_in_executor(thread, self._work, together))
        except Exception as error:
            if len(batch) > 1:
                # One request's fault must not fail the others.
                for request in batch:
                    await self._answer([request], thread)
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for items, future in batch:
            own = [next(answers) for _ in items]
            if not future.done():
                future.set_result(own)
