FROM registry.test/debian
USER root
ENV ANSWER=/task/answer
WORKDIR /task
COPY data data
RUN chmod a-w data/numbers.txt
