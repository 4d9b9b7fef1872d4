"""Plays a measured run against the engine that serves, in virtual time."""

import math
from collections.abc import Sequence
from heapq import heappop, heappush

from replay_service.experiments.fit.runs import Measured
from replay_service.pacing.engine import Engine, Generation
from replay_service.pacing.engine_file import EngineSpec


def simulate(spec: EngineSpec, requests: Sequence[Measured]) -> list[Measured]:
    """The same requests, with the engine's times. A client that waited for a reply waits for the engine's."""
    engine, origin = Engine(spec), requests[0].start
    arrivals = [(each.start - origin, place) for place, each in enumerate(requests) if each.follows is None]
    followers = {each.follows: place for place, each in enumerate(requests)}
    places: dict[Generation, int] = {}
    first_tokens: dict[Generation, float] = {}
    simulated, now = list(requests), 0.0
    while arrivals or not engine.is_idle:
        while arrivals and (arrivals[0][0] <= now or engine.is_idle):
            arrived, place = heappop(arrivals)
            places[generation := Generation(requests[place].work, arrived)] = place
            engine.add(generation)
        step = engine.schedule(quiet_until=arrivals[0][0] if arrivals else math.inf)
        now = step.end
        for generation in engine.complete(step):
            if generation.generated == 1:
                first_tokens[generation] = now
            if generation.generated == generation.work.output:
                place, arrived = places[generation], generation.arrived
                request = requests[place]
                simulated[place] = Measured(request.work, arrived, first_tokens[generation] - arrived, now - arrived)
                if (follower := followers.get(place)) is not None:
                    pause = requests[follower].start - request.start - request.duration
                    heappush(arrivals, (now + max(pause, 0), follower))
    return simulated
