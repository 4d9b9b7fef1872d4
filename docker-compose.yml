# docker compose up                        serves ./trajectories on 127.0.0.1:9100
# docker compose --profile monitoring up   adds Prometheus (9090) and Grafana (3000)
# docker compose run --rm sandbox          runs a real agent against it (the demo profile)
# Put RUN_AS="$(id -u):$(id -g)" in front if only you can read the logs.
name: replay-service

services:
  replay:
    build:
      context: .
      args:
        TOKENIZER: ${TOKENIZER:-}
    user: ${RUN_AS:-10001:10001}
    ports:
      - ${PUBLISH_ADDRESS:-127.0.0.1}:${PUBLISH_PORT:-9100}:9100
    environment:
      REPLAY_PATHS: /trajectories
      REPLAY_WATCH: "true"
      # A catalog is private, so each user has one.
      REPLAY_CATALOG: /tmp/catalog-${RUN_AS:-10001:10001}
      # These pass through from your shell when set. Any other option of `serve` can be added.
      REPLAY_API_KEY:
      REPLAY_WORKERS:
      REPLAY_INTER_TOKEN_TIME:
      REPLAY_TIME_TO_FIRST_TOKEN:
      REPLAY_TIMING:
      REPLAY_SPEED:
      REPLAY_ON_MISS:
      REPLAY_ON_DIVERGENCE:
      REPLAY_LOG_FORMAT:
    volumes:
      - ${TRAJECTORIES:-./trajectories}:/trajectories:ro
      - scratch:/tmp
    networks: [default, sandbox]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than --shutdown-grace. Docker's own 10 s would kill streams in flight.
    stop_grace_period: 35s

  # The pattern to copy: your agent's image and command, with its base URL pointed at `replay`.
  sandbox:
    profiles: [demo]
    build: deploy/sandbox
    depends_on:
      replay:
        condition: service_healthy
    environment:
      OPENAI_BASE_URL: http://replay:9100/v1
      OPENAI_API_KEY: ${REPLAY_API_KEY:-unused}
      # No first-run questions, and no price list to fetch.
      MSWEA_CONFIGURED: "true"
      MSWEA_COST_TRACKING: ignore_errors
      LITELLM_LOCAL_MODEL_COST_MAP: "True"
      LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS: "True"
    volumes:
      - ./trajectories/demo-repo:/task:ro
    command:
      - bash
      - -ec
      - |
        cd "$$(mktemp -d)"
        cp -r /task/. .
        mini --model openai/replay --yolo --exit-immediately --task "$$(cat TASK.md)" </dev/null
        python3 check.py
    networks: [sandbox]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/files/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/replay-service.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/replay-service.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/replay-service.yml:ro
      - ./helm/files/dashboard.json:/etc/grafana/dashboards/replay-service.json:ro

volumes:
  scratch:

networks:
  # The agent has no route to the internet, so it cannot reach a real model by mistake.
  sandbox:
    internal: true
