# The demo's sandbox: an unmodified agent, and the Python that the task needs.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
RUN python3 -m venv /opt/agent \
    && /opt/agent/bin/pip install --quiet --no-cache-dir --no-compile mini-swe-agent==2.4.6 \
    && useradd --uid 10001 --create-home agent
ENV PATH=$PATH:/opt/agent/bin
USER 10001
WORKDIR /home/agent
