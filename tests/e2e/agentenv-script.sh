#!/bin/bash
# A script as a user of AgentENV would write it, with every command of that project's CLI reference.
# It runs in an empty directory. IMAGE is a tagged image called `shell` that has BusyBox.
set -euo pipefail
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR

printf '%s\n%s\n' "$SERVER_URL" "$SERVER_KEY" | aenv auth
for shell in bash zsh fish; do
    aenv completion $shell >completion.$shell
    test -s completion.$shell
done

# Templates
aenv pull "$IMAGE" --cpu-count 1 --memory-mb 512 --timeout 600
aenv template watch shell
aenv pull "$IMAGE" --name later --cpu 1 --mem 512 --detach
aenv templates watch later

mkdir -p app/deploy
echo 'from the context' >app/page
cat >app/deploy/Dockerfile.app <<'EOF'
FROM scratch
ARG GREETING
COPY page /page
RUN --mount=type=cache,target=/cache --mount=type=secret,id=word echo "$GREETING $(cat /run/secrets/word)" >/built
HEALTHCHECK --interval=1s --retries=100 CMD test -e /tmp/serving
CMD touch /tmp/serving && sleep 3600
EOF
WORD=world aenv build app -f app/deploy/Dockerfile.app --name my-app --image "$IMAGE" --cpu 1 --memory 512 \
    --build-arg GREETING=hello --secret id=word,env=WORD --no-cache --progress plain --timeout 3600 \
    --buildctl /usr/bin/buildctl
[[ $(aenv templates list --output json) == *'"my-app"'* ]]

# Volumes
aenv volume create workspace --size-mb 1024 --mode exclusive
aenv volume create job-data --from-volume workspace
[[ $(aenv volume ls) == *'"job-data"'* ]]
[[ $(aenv volume inspect job-data) == *'"exclusive"'* ]]

# Sandboxes
id=$(aenv start my-app --secure -d --timeout 600 --volume /workspace/data=job-data)
[[ $(aenv exec "$id" cat /built /page /tmp/serving) == $'hello world\nfrom the context' ]]
[[ $(aenv exec "$id" -- echo --timeout 10) == '--timeout 10' ]]
[[ $(aenv list) == *'"onTimeout": "pause"'* ]]
aenv timeout "$id" 900
aenv pause "$id"
aenv resume "$id" --timeout 1200
[[ $(echo 'echo attached' | aenv cn "$id") == attached ]]

aenv upload "$id" ./app /projects/
aenv upload --user root "$id" ./app/page /workspace/data/result.txt
aenv download "$id" /workspace/data/result.txt
cmp result.txt app/page
echo mine >result.txt
if aenv download "$id" /workspace/data/result.txt ./result.txt; then exit 1; fi
[[ $(<result.txt) == mine ]]
aenv download --user root --force "$id" /workspace/data/result.txt ./result.txt
cmp result.txt app/page
mkdir backup
aenv download "$id" /projects/app ./backup/
diff -r app backup/app

# Snapshots
aenv snapshot create "$id" --name my-checkpoint
[[ $(aenv snap ls --sandbox-id "$id" --output table) == *'IMAGE REF'*my-checkpoint* ]]
aenv delete "$id"

cold=$(aenv start --cold "$IMAGE" --cpu-count 1 --mem 512 --disk-size-mb 2048 --detach)
[[ $(aenv snapshot list --sandbox-id "$cold") == '[]' ]]
aenv rm "$cold"

for name in my-checkpoint my-app later; do
    aenv template delete $name
done
aenv template rm shell
aenv volume delete job-data
aenv volume delete workspace
[[ $(aenv ls) == '[]' ]]
