#!/usr/bin/env bash
# What a list of stages begins with: the check that it is sealed, the hosts, the operator, and `stage`.
set -euo pipefail
if [[ $(tr '\0' ' ' </proc/1/cmdline) != *'ansible/seal --inside'* ]]; then
    echo "start the suite with tests/system/run ansible" >&2
    exit 2
fi

lab=/run/lab
mkdir "$lab"
source tests/system/ansible/hosts.sh
source tests/system/ansible/operator.sh
source tests/system/ansible/stages.sh
trap '[ $? = 0 ] || { set +e; show_logs; }' EXIT
trap 'exit 1' TERM

stage() {
    local started=$SECONDS
    "$1"
    [ -e "$lab/enough" ] || expect "what the producer ended with in $1" "$(cat "$lab/published" 2>/dev/null)" ""
    echo "ok $1 ($((SECONDS - started))s)"
}
