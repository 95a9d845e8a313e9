// A small shop's topics, subscriptions and events, for the tests to look at.

const TOPICS = {
  orders: { billing: { max_attempts: 2, backoff_ms: [0] }, warehouse: {}, analytics: {} },
  payments: { ledger: {}, refunds: { filters: [{ exact: { type: "payment.refunded" } }] } },
  shipments: { mailer: { backoff_ms: [3_600_000] } },
};
const SOURCES = { order: "/shop/checkout", payment: "/bank/gateway", parcel: "/warehouse/packing" };

async function openShop({ create }) {
  const settings = (topic) => ({ partitions: topic === "orders" ? 3 : 1, dedup_window_ms: 600_000 });
  await Promise.all(
    Object.entries(TOPICS).map(([topic, subscriptions]) => create(topic, settings(topic), subscriptions)),
  );
}

const event = (type, id, more) => ({ specversion: "1.0", id, source: SOURCES[type.split(".")[0]], type, ...more });

let ordered = 0;

/** Orders that are each a flow of their own. */
const orders = (count, more) =>
  Array.from({ length: count }, () => {
    const id = `order-${++ordered}`;
    return event("order.placed", id, { correlationid: id, partitionkey: id, data: { total: ordered % 90 }, ...more });
  });

module.exports = { openShop, event, orders };
