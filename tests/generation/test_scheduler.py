"""The scheduler, with a list of tokens in place of each cache."""

import random

import pytest

from graphshard.generation.scheduler import Scheduler, Traits


class Bench:
    """Follows the steps as a rank would, and holds each cache to the text that it stands for."""

    def __init__(self, max_batch=4, lanes=1, **traits):
        self.traits = Traits(**traits)
        self.scheduler = Scheduler(self.traits, max_batch, lanes, chunk=8)
        self.max_batch, self.caches, self.left, self.texts, self.steps = max_batch, {}, {}, [], []

    def add(self, prompt, count):
        self.left[number := len(self.texts)] = count
        self.texts.append(list(prompt))
        self.scheduler.add(number, self.texts[-1])
        return number

    def step(self):
        step = self.scheduler.schedule()
        for source, target, length in step.copies:
            assert source.lane == target.lane
            self.caches[target] = self.prefix(source, length)
        ends = {slot.cached + step.width for slot in step.slots}
        assert 0 < len(step.slots) <= self.max_batch
        assert len(ends) == 1 or self.traits.pads
        if step.width > 1 and any(slot.cached for slot in step.slots):
            assert len({slot.lane for slot in step.slots}) == len(step.slots)
        self.steps.append({slot.request: (slot.cached, step.width) for slot in step.slots})
        for slot in step.slots:
            fed = slot.tokens[slot.cached :][: step.width]
            assert len(fed) == step.width
            # As longrope does, the model goes by the longest row.
            cache = self.prefix(slot, slot.cached) + [(t, self.regime(max(ends))) for t in fed]
            assert cache == [(t, self.regime(len(slot.tokens))) for t in slot.tokens[: len(cache)]]
            self.caches[slot] = cache
        self.scheduler.advance(step)
        for slot in step.slots:
            if not slot.pending:
                slot.tokens.append(sum(slot.tokens) % 3)
                self.left[slot.request] -= 1
                if not self.left[slot.request]:
                    self.scheduler.remove(slot.request)

    def prefix(self, slot, length):
        cache = self.caches.get(slot, [])
        assert length in (0, len(cache)) or length < len(cache) <= self.traits.rewinds_until
        return cache[:length]

    def regime(self, length):
        return sum(length >= switch for switch in self.traits.switches)

    def finish(self):
        self.steps = []
        while self.scheduler.busy:
            self.step()
        return self.steps


def test_requests_share_steps_and_the_next_takes_a_free_place():
    bench = Bench(max_batch=2)
    for prompt, count in ([1, 1], 2), ([2, 2, 2], 4), ([3], 1):
        bench.add(prompt, count)
    assert bench.finish() == [
        {0: (0, 2)},
        {1: (0, 3)},
        {0: (2, 1), 1: (3, 1)},
        {1: (4, 1), 2: (0, 1)},
        {1: (5, 1)},
    ]


def test_short_prompts_of_one_length_are_read_together_up_to_a_chunk():
    bench = Bench()
    for token, length in enumerate([3, 4, 3, 3]):
        bench.add([token] * length, 1)
    assert [list(step) for step in bench.finish()] == [[0, 2], [3], [1]]


def test_a_long_prompt_goes_in_chunks_while_others_stream():
    bench = Bench()
    bench.add([7], 4)
    bench.step()
    bench.add(range(20), 1)
    first = [{1: (0, 8)}, {0: (1, 1)}, {1: (8, 8)}, {0: (2, 1)}, {1: (16, 4)}, {0: (3, 1)}]
    assert bench.finish() == first


def test_a_next_turn_goes_on_from_its_cache_though_another_came_between():
    bench = Bench()
    chat = bench.add([9, 9, 4, 5, 6, 7], 3)
    bench.finish()
    bench.add([9, 9, 8, 8], 1)
    assert bench.finish() == [{1: (2, 2)}]
    bench.add([*bench.texts[chat], 5, 5], 1)
    assert bench.finish() == [{2: (8, 3)}]


def test_a_coarse_model_reads_a_prompt_in_the_same_pieces_each_time():
    bench = Bench(is_coarse=True)
    bench.add(range(13), 1)
    assert bench.finish() == [{0: (0, 8)}, {0: (8, 5)}]
    bench.add(range(13), 1)
    assert bench.finish() == [{1: (8, 5)}]
    bench.add([*bench.texts[1], 7, 7], 1)  # but a next turn goes on from all that is there
    assert bench.finish() == [{2: (13, 3)}]


def test_replicas_share_the_rows_and_read_prompts_at_the_same_time():
    bench = Bench(lanes=2)
    for token in range(4):
        bench.add([token] * 5, 2)
    assert [list(step) for step in bench.finish()] == [[0, 1], [2, 3], [0, 1, 2, 3]]


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize(
    "traits", [{}, {"pads": False}, {"rewinds_until": 0}, {"rewinds_until": 6}, {"switches": (12,)}]
)
def test_every_cache_holds_its_own_text_whatever_comes_and_goes(traits, lanes):
    bench, chance = Bench(5, lanes, **traits), random.Random(0)
    for _ in range(1500):
        if chance.random() < 0.2:
            start = chance.choice([[], *bench.texts[-5:]])[: chance.randrange(40)]
            bench.add(start + chance.choices(range(3), k=chance.randrange(1, 12)), 4)
        if bench.left and chance.random() < 0.03:
            bench.scheduler.remove(cancelled := chance.choice(list(bench.left)[-4:]))
            del bench.left[cancelled]
        if bench.scheduler.busy:
            bench.step()
    bench.finish()
    assert len(bench.left) > 200 and not any(bench.left.values())


def test_past_its_steady_length_a_text_is_read_whole_and_runs_apart():
    bench = Bench(steady_until=10)
    bench.add(range(20), 3)
    bench.add(range(15), 2)
    steps = [{0: (0, 20)}, {0: (20, 1)}, {1: (0, 15)}, {0: (21, 1)}, {1: (15, 1)}]
    assert bench.finish() == steps
