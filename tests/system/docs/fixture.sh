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
