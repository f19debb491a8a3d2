FROM registry.test/busybox
COPY --chmod=755 pay /site/cgi-bin/
