# A host with systemd on which aenv is not installed. It has the guest kernel, which tests cannot download.
FROM localhost/aenv-test
# It runs privileged, so nothing may start that would configure the real host's kernel, devices or consoles.
RUN apt-get update && apt-get install -y --no-install-recommends dbus systemd \
    && find /etc/systemd/system /usr/lib/systemd/system -path '*.wants/*' ! -name '*journald*' ! -name 'dbus*' -delete \
    && rm -rf /usr/local/bin/aenv /usr/lib/systemd/system-generators /usr/sbin/policy-rc.d
ENTRYPOINT ["/usr/lib/systemd/systemd", "--unit=multi-user.target"]
STOPSIGNAL SIGRTMIN+3
