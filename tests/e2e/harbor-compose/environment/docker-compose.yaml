services:
  main:
    stop_grace_period: 100ms
    volumes: ["${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}"]
    depends_on:
      ledger: {condition: service_healthy}
  ledger:
    build: ledger
    command: [sh, -c, "echo ${PRICE} >/site/price && exec httpd -f -p 8000 -h /site"]
    healthcheck: {test: "wget -qO- 127.0.0.1:8000/price", interval: 200ms, retries: 100000, timeout: 1h}
