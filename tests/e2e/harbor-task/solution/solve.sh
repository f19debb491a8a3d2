#!/bin/sh
set -e
awk '{ sum += $1 } END { print sum }' data/numbers.txt >"$ANSWER"
curl -fsS -o download http://web.example.test/download
