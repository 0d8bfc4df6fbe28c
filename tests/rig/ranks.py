"""Ranks as threads of which only one runs at a time, so that a seed still decides everything."""

import threading
from dataclasses import replace

import torch

from hicache import ModelSpec, RankError


class Lockstep:
    """Each rank runs until its next collective, and then hands over to the next."""

    def __init__(self, size):
        self.size = size
        self.collectives = 0
        self._turns = [threading.Semaphore(rank == 0) for rank in range(size)]
        self._messages = [[] for _ in range(size)]
        self._ended = set()

    def run(self, program):
        """Call `program(channel)` as every rank. Return their results, or raise the first error."""
        results, errors = [None] * self.size, []

        def main(rank):
            self._turns[rank].acquire()
            try:
                results[rank] = program(Channel(self, rank))
            except BaseException as error:
                errors.append(error)
            self._ended.add(rank)
            self._hand_over(rank)

        threads = [threading.Thread(target=main, args=[rank], daemon=True) for rank in range(self.size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        return results

    def gather(self, rank, message):
        turn = len(self._messages[rank])
        self._messages[rank].append(message)
        self._hand_over(rank)
        self._turns[rank].acquire()
        if any(len(messages) <= turn for messages in self._messages):
            raise RankError("a rank has ended")
        self.collectives = turn + 1
        gathered = [messages[turn] for messages in self._messages]
        assert len(set(map(len, gathered))) == 1, "the ranks are in different collectives"
        if turn:
            self._messages[rank][turn - 1] = None
        return gathered

    def _hand_over(self, rank):
        for other in range(rank + 1, rank + 1 + self.size):
            if other % self.size not in self._ended:
                self._turns[other % self.size].release()
                return


class Channel:
    def __init__(self, lockstep, rank):
        self.rank, self.size, self._lockstep = rank, lockstep.size, lockstep

    def gather(self, message):
        return self._lockstep.gather(self.rank, message)


def by_heads(spec, rank, replicated=()):
    """A tensor-parallel shard. Its size is beside the point, so it keeps that of the whole."""
    components = {
        name: replace(c, replicated=True) if name in replicated else replace(c, first_head=rank)
        for name, c in spec.components.items()
    }
    return ModelSpec(spec.identity, components)


def by_layers(spec, rank, random):
    """A stage of a pipeline: other layers, other widths, and perhaps not every component."""
    components = {}
    for name in random.sample(list(spec.components), random.randint(1, len(spec.components))):
        layers = range(8 * rank, 8 * rank + random.randint(1, 2))
        row = {"x": ((random.choice([3, 8]),), torch.uint8)}
        shorthand = dict.fromkeys({"kv_heads", "head_dim", "dtype"} & set(vars(spec.components[name])))
        components[name] = replace(spec.components[name], layers=list(layers), tensors=row, **shorthand)
    return ModelSpec(spec.identity, components)
