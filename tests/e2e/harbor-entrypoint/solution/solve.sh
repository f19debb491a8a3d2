#!/bin/sh
echo $(($(cat factor) * SEED * $(cat /tmp/secret) + ${MISTAKE:-0})) >/tmp/answer
