# An application with PostgreSQL and Redis. Its images come from Debian's packages. From the checkout, run:
#
#   for name in shop postgresql redis; do
#       scripts/base-image $name.tar $name
#       aenv pull docker-archive:$name.tar
#   done
#   aenv compose build -f examples/compose/compose.yaml --name stack
#   aenv run stack -- curl -s -X POST localhost:8080/tea
name: shop

services:
  main:
    image: template://shop
    command: [python3, /app/shop.py]
    init: true
    volumes:
      - ./shop.py:/app/shop.py:ro
    ports:
      - "8080:8080"
    networks: [default, data]
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8080/"]
      interval: 2s
      start_period: 10m
      start_interval: 2s

  db:
    image: template://postgresql
    user: postgres
    command:
      - sh
      - -c
      - |
        echo 'host all all all trust' >/tmp/access
        exec /usr/lib/postgresql/*/bin/postgres -D /etc/postgresql/*/main -h '*' -k /tmp -c hba_file=/tmp/access -c ssl=off
    stop_signal: SIGINT
    volumes:
      - orders:/var/lib/postgresql
    networks: [data]
    healthcheck:
      test: /usr/lib/postgresql/*/bin/pg_isready --host localhost
      interval: 2s
      start_period: 10m
      start_interval: 2s

  cache:
    image: template://redis
    user: redis
    command: [redis-server, --protected-mode, "no", --save, ""]
    networks: [data]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      start_period: 10m
      start_interval: 2s

networks:
  data:
    internal: true

volumes:
  orders:
