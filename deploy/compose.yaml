# A cluster on one machine, to try things: a gateway, two nodes, PostgreSQL and an S3 server. See docs/guides/cluster.md.
name: aenv

x-settings: &settings
  AENV_DATABASE: postgres://aenv:${AENV_PASSWORD:?choose a password of 8 or more letters and digits}@database/aenv

x-node-settings: &node-settings
  <<: *settings
  AENV_STORE: s3://aenv/store
  AENV_HYPERVISOR: ${AENV_HYPERVISOR:-auto}
  # The nodes share this machine, so each must be told its part.
  AENV_MEMORY_LIMIT: ${AENV_MEMORY_LIMIT:-4GiB}
  # Well within stop_grace_period, so that a node has time to pause what it could not hand over.
  AENV_DRAIN_TIMEOUT: 400
  # Passed on if it is set. Secrets and header rules need it.
  AENV_SECRETS_KEY:
  AWS_ENDPOINT_URL: http://store:9000
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: aenv
  AWS_SECRET_ACCESS_KEY: ${AENV_PASSWORD}

x-aenv: &aenv
  image: ${AENV_IMAGE:-aenv}
  restart: unless-stopped
  depends_on:
    database: {condition: service_healthy}
    store: {condition: service_started}

x-node: &node
  <<: *aenv
  command: [node]
  privileged: true
  stop_grace_period: 10m

services:
  gateway:
    <<: *aenv
    command: [gateway]
    user: "65534"
    read_only: true
    ports: ["127.0.0.1:8000:8000"]
    environment:
      <<: *settings
      AENV_API_KEY: ${AENV_API_KEY:?choose an API key, such as e2b_ and 40 hexadecimal digits}

  node1:
    <<: *node
    environment:
      <<: *node-settings
      AENV_ADVERTISE: node1
      AENV_NODE_NAME: node1
    volumes: ["node1:/var/lib/aenv", "/dev:/dev"]

  node2:
    <<: *node
    environment:
      <<: *node-settings
      AENV_ADVERTISE: node2
      AENV_NODE_NAME: node2
    volumes: ["node2:/var/lib/aenv", "/dev:/dev"]

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: aenv
      POSTGRES_PASSWORD: ${AENV_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, localhost, --username, aenv]
      interval: 2s
      retries: 30

  store:
    # A fork of MinIO, whose own images are no longer published.
    image: ${AENV_S3_IMAGE:-pgsty/silo:RELEASE.2026-11-12T00-00-00Z}
    restart: unless-stopped
    # A directory is a bucket. AENV_S3_IMAGE may name a copy of MinIO, whose program has the other name.
    entrypoint: [sh, -c, 'mkdir -p /data/aenv && exec "$$(command -v silo || command -v minio)" server /data']
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${AENV_PASSWORD}
    volumes: ["store:/data"]

volumes:
  node1:
  node2:
  database:
  store:
