#!/bin/sh
# All three files came through the host. The verifier has a network, which the agent had not.
if [ "$(cat /tmp/receipt /tmp/total /var/payments/* | xargs)" = "42 42 42" ] && curl -fsS -o /dev/null http://web.example.test/; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
