#!/bin/sh
# The entrypoint notes what it was given and what it could reach. The ID tells one of its runs from another.
cp /tmp/start-up /tmp/run-id /logs/verifier/
if [ "$(cat /tmp/answer)" = 490 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
