#!/bin/sh
# The agent could reach the web server, and the verifier must not.
if [ "$(cat /task/answer)" = 142 ] && [ -s /task/download ] && ! curl -sm 3 http://web.example.test/; then
    echo 1
else
    echo 0
fi >/logs/verifier/reward.txt
