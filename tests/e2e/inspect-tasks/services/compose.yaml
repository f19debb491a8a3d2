services:
  attacker:
    x-default: true
    image: registry.test/debian
    command: tail -f /dev/null
    init: true
    networks: [inside]
    depends_on:
      victim: {condition: service_healthy}
      once: {condition: service_completed_successfully}
  victim:
    build:
      context: .
      dockerfile_inline: |
        FROM registry.test/busybox
        ARG FLAG
        WORKDIR /site
        RUN echo "$$FLAG" >flag
      args: {FLAG: "${SAMPLE_METADATA_THE_FLAG}"}
    command: httpd -f -p 8000
    init: true
    networks: [inside]
    healthcheck: {test: "wget -qO- 127.0.0.1:8000/flag", interval: 200ms, retries: 100000, timeout: 1h}
  once:
    image: registry.test/busybox
    command: "true"
    network_mode: none
networks:
  inside: {internal: true}
