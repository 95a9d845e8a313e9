#!/usr/bin/env bash
# What a reference page takes for granted: a node, a topic `orders`, a subscription `billing` and a file events.jsonl.

wait_for_node() {
    until curl -sf http://127.0.0.1:7680/readyz >/dev/null; do sleep 0.05; done
}

start_node() {
    setsid --fork weirline serve --data-dir "$HOME/node" --cores 1 >"$HOME/node.log" 2>&1
    for id in 1 2 3; do
        echo '{"specversion": "1.0", "id": "'$id'", "source": "/shop", "type": "order.placed", "data": {"total": 42}}'
    done >events.jsonl
    wait_for_node
}

make_orders() {
    curl -s -X PUT http://127.0.0.1:7680/v1/topics/orders >/dev/null
    curl -s -X PUT http://127.0.0.1:7680/v1/topics/orders/subscriptions/billing >/dev/null
}

forget_orders() {
    curl -s -X DELETE http://127.0.0.1:7680/v1/topics/orders >/dev/null || true
}

# Each of these two takes a program's text, and becomes that program.
run_python() {
    exec "$WEIRLINE_SDKS/python/bin/python" -u -c "$1"
}

run_ts() {
    local folder
    folder=$(mktemp -d -p "$WEIRLINE_SDKS")
    printf %s "$1" >"$folder/example.mts"
    (cd "$folder" && "$TSC" --strict --skipDefaultLibCheck --module node20 --target es2023 example.mts)
    exec node "$folder/example.mjs"
}

stop_once_it_prints() {
    weirline publish orders events.jsonl
    "${@:2}" >printed &
    until grep -q "$1" printed; do kill -0 $! && sleep 0.1 || return; done
    kill $!
    wait $!
}
