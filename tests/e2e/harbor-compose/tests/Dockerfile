FROM registry.test/debian
USER root
COPY test.sh /tests/
