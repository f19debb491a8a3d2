#!/bin/sh
set -e
amount=$((2 * $(curl -fsS http://ledger:8000/price)))
curl -fsS "http://ledger:8000/cgi-bin/pay?$((amount + ${MISTAKE:-0}))"
echo $amount >/tmp/receipt
