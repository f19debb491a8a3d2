#!/bin/sh
set -e
awk -v sum="${MISTAKE:-0}" '{ sum += $1 } END { print sum }' data/numbers.txt >"$ANSWER"
curl -fsS -o download http://web.example.test/download
