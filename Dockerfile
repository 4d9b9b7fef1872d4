# DL3064 takes TOKENIZER for a secret token.
# hadolint global ignore=DL3064

# Any Debian-like image with Python 3.11 or newer and its venv module.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
WORKDIR /src

# The dependencies come first, so that a change to the source does not fetch them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/venv \
    && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; print(*p["dependencies"], *p["optional-dependencies"]["redis"], sep="\n")' > requirements.txt \
    && pip install --quiet --constraint constraints.txt --requirement requirements.txt

# A Hugging Face name. That tokenizer is saved in the image, which then needs no internet to use it.
ARG TOKENIZER=""
RUN mkdir /opt/tokenizer \
    && if [ -n "$TOKENIZER" ]; then \
        python -c 'import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained("/opt/tokenizer")' "$TOKENIZER" \
        && chmod -R a+rX /opt/tokenizer; \
    fi

COPY README.md ./
COPY trajectories trajectories
COPY replay_service replay_service
RUN pip install --quiet --no-deps . && pip uninstall --quiet --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/tokenizer /opt/tokenizer
ARG TOKENIZER=""
# The root file system may be read-only, so whatever a library caches goes to /tmp.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    REPLAY_HOST=0.0.0.0 \
    REPLAY_PORT=9100 \
    REPLAY_TOKENIZER=${TOKENIZER:+/opt/tokenizer}
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
EXPOSE 9100
# The port opens only once the recordings are loaded. http.client, unlike urllib, ignores proxy variables.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-I", "-S", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['REPLAY_PORT']), timeout=4); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["replay-service"]
CMD ["serve"]
