# NODEWISE_TOKEN=... docker compose up --build            a CPU worker
# NODEWISE_TOKEN=... docker compose --profile gpu up --build    a GPU worker as well
name: nodewise

x-nodewise: &nodewise
  build: .
  restart: unless-stopped
  init: true
  stop_grace_period: 45s
  environment:
    NODEWISE_REDIS_URL: redis://redis:6379/0
    NODEWISE_TOKEN: ${NODEWISE_TOKEN:?set NODEWISE_TOKEN to a long random text}
    NODEWISE_PUBLIC_URL: ${NODEWISE_PUBLIC_URL:-}
    NODEWISE_WEBHOOK_SECRET: ${NODEWISE_WEBHOOK_SECRET:-}
    NODEWISE_OUTBOUND_HOSTS: ${NODEWISE_OUTBOUND_HOSTS:-}
    NODEWISE_MAX_UPLOAD_BYTES: ${NODEWISE_MAX_UPLOAD_BYTES:-}
    NODEWISE_MAX_QUEUED_JOBS: ${NODEWISE_MAX_QUEUED_JOBS:-}
    NODEWISE_JOB_TIMEOUT_SECONDS: ${NODEWISE_JOB_TIMEOUT_SECONDS:-}
    NODEWISE_JOB_MEMORY_BYTES: ${NODEWISE_JOB_MEMORY_BYTES:-}
    NODEWISE_CLIENT_TIMEOUT_SECONDS: ${NODEWISE_CLIENT_TIMEOUT_SECONDS:-}
    NODEWISE_WEBHOOK_TIMEOUT_SECONDS: ${NODEWISE_WEBHOOK_TIMEOUT_SECONDS:-}
    NODEWISE_WORKER_ABSENCE_SECONDS: ${NODEWISE_WORKER_ABSENCE_SECONDS:-}
    NODEWISE_RETENTION_DAYS: ${NODEWISE_RETENTION_DAYS:-}
    NODEWISE_RETENTION_BYTES: ${NODEWISE_RETENTION_BYTES:-}
  volumes:
    - files:/data
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *nodewise
  command: [worker]
  # The image's check asks the front end's port, on which a worker does not listen.
  healthcheck:
    disable: true

services:
  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    restart: unless-stopped
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
      timeout: 3s
      retries: 12

  front:
    <<: *nodewise
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        EXTRAS: "[gpu]"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  files:
  redis:
