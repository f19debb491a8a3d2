# The one image of every role. Its context is a directory that holds the binary, whose build needs npm for the
# console's libraries:
#
#   AENV_REQUIRE_CONSOLE_LIBRARIES=1 cargo build --release -p aenv
#   docker build -t aenv -f deploy/Dockerfile target/release
#
# The base is a Debian or Ubuntu whose glibc is no older than that of the machine that built the binary.
ARG BASE=debian:trixie-slim
FROM ${BASE}
USER root
WORKDIR /
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates debian-archive-keyring e2fsprogs iproute2 kmod nftables qemu-system-x86 tini xz-utils \
    && rm -rf /var/lib/apt/lists/*
COPY aenv /usr/local/bin/aenv

# The guest kernel and Firecracker are in the image, so a node downloads nothing. `emulated` leaves Firecracker out.
ARG HYPERVISOR=firecracker
RUN aenv setup --home /usr/share/aenv --hypervisor "$HYPERVISOR" && chmod -R a+rX /usr/share/aenv
ENV AENV_HOME=/var/lib/aenv AENV_LISTEN=0.0.0.0:8000 AENV_FIRECRACKER=/usr/share/aenv/bin/firecracker
# Running sandboxes would end with the container.
ENV AENV_DRAIN_ON_STOP=true
EXPOSE 8000

# A pod with an IPv6 address listens on [::], which takes IPv4 too. That cannot be the default, since it fails on a kernel
# without IPv6. The script is written here because the context holds only the binary.
RUN printf '%s\n' \
    'case $1 in serve | node | doctor)' \
    '    mkdir -p "$AENV_HOME"' \
    '    [ -e "$AENV_HOME/guest" ] || ln -s /usr/share/aenv/guest "$AENV_HOME"' \
    'esac' \
    'if [ "$KUBERNETES_SERVICE_HOST" ] && [ "$AENV_LISTEN" = 0.0.0.0:8000 ] && [ "$(ip -6 address show scope global)" ]; then' \
    '    AENV_LISTEN="[::]:8000"' \
    'fi' \
    'exec aenv "$@"' >/usr/share/aenv/entrypoint
# tini collects the processes that outlive their parents.
ENTRYPOINT ["tini", "--", "sh", "-e", "/usr/share/aenv/entrypoint"]
CMD ["serve"]
