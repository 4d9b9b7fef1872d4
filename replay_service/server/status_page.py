"""The page at `GET /`."""

from replay_service.server.service import Service


def render(service: Service) -> str:
    return f"<title>replay-service</title>{int(service.metrics.total('trajectories'))} recordings"
