"""Plays the scenarios' parts with the Python SDK, blocking or with asyncio. test_scenarios.py has the commands."""

import asyncio
import base64
import json
import os
import sys
import time

import weirline

KINDS = {weirline.Rejected: "rejected", weirline.OutcomeUnknown: "unknown", weirline.NoReply: "no_reply"}
style, command, given = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
topic, name = given["topic"], given.get("subscription")
names = [topic, name] if name else [topic]
kind = "subscription" if name else "topic"
working = {"concurrency": given.get("concurrency", 1), "grace": given.get("grace_ms", 30_000) / 1000}
seen, acked = set(), set()


def say(value):
    if isinstance(value, weirline.Error):
        value = {"kind": KINDS.get(type(value), "error"), "code": value.code, "message": str(value)}
    if isinstance(value, weirline.Position):
        value = {"partition": value.partition, "offset": value.offset, "duplicate": value.duplicate}
    sys.stdout.write(json.dumps(value) + "\n")


def settle(delivery):
    """Tells whether the consumer has all that it wants."""
    event = dict(delivery.event)
    if isinstance(delivery.data, bytes):
        event["data_base64"] = base64.b64encode(event.pop("data")).decode()
    say({"event": event, "attempt": delivery.attempt})
    if "first" not in event or event["id"] in seen:
        delivery.ack()
        acked.add(event["id"])
    elif event["first"] == "nack":
        delivery.nack("not yet", delay=0)
    else:
        delivery.release()
    seen.add(event["id"])
    return len(acked) == given["count"]


def pauses(job):
    say({"start": job.event["id"], "attempt": job.attempt})
    yield job.data.get("sleep_ms", 0) / 1000
    while not os.path.exists(job.data.get("wait_for", "/")):
        yield 0.02
    if job.attempt <= job.data.get("failures", 0):
        raise RuntimeError("failed on purpose" + ("\ud800\0" + "é" * 100_000 if "crash" in job.data else ""))


def blocking(client):
    def handle(job):
        for seconds in pauses(job):
            time.sleep(seconds)
        if "topic" in job.data:
            client.publish(job.data["topic"], job.data["publish"])
            client.producer(job.data["topic"]).publish(job.data["send"])
        if "reply" in job.data:
            client.reply(job, job.data["reply"])
        say({"end": job.event["id"]})

    def attempt(call, *arguments):
        try:
            return call(*arguments)
        except weirline.PublishError as error:
            return error

    if command == "create":
        say(getattr(client, f"create_{kind}")(*names, **given["settings"]))
    elif command == "delete":
        getattr(client, f"delete_{kind}")(*names)
    elif command == "publish":
        producer = client.producer(topic)
        for sent in [attempt(producer.send, json.loads(line)) for line in sys.stdin]:
            say(attempt(sent.result) if isinstance(sent, weirline.Receipt) else sent)
        attempt(producer.close)
    elif command == "consume":
        with client.consume(topic, name, subscriber=given.get("subscriber")) as consumer:
            any(map(settle, consumer))
    elif command == "request":
        say(client.request(topic, given["event"], given.get("timeout_ms", 30_000) / 1000))
    else:
        client.worker(topic, name, handle, **working).run()


async def asynchronous(client):
    async def handle(job):
        for seconds in pauses(job):
            await asyncio.sleep(seconds)
        if "topic" in job.data:
            await client.publish(job.data["topic"], job.data["publish"])
            await client.producer(job.data["topic"]).publish(job.data["send"])
        if "reply" in job.data:
            await client.reply(job, job.data["reply"])
        say({"end": job.event["id"]})

    async def attempt(awaitable):
        try:
            return await awaitable
        except weirline.PublishError as error:
            return error

    async with client:
        if command == "create":
            say(await getattr(client, f"create_{kind}")(*names, **given["settings"]))
        elif command == "delete":
            await getattr(client, f"delete_{kind}")(*names)
        elif command == "publish":
            producer = await client.producer(topic)
            for sent in [await attempt(producer.send(json.loads(line))) for line in sys.stdin]:
                say(await attempt(sent) if isinstance(sent, weirline.Receipt) else sent)
            await attempt(producer.close())
        elif command == "consume":
            async with client.consume(topic, name, subscriber=given.get("subscriber")) as consumer:
                async for delivery in consumer:
                    if settle(delivery):
                        break
        elif command == "request":
            say(await client.request(topic, given["event"], given.get("timeout_ms", 30_000) / 1000))
        else:
            await client.worker(topic, name, handle, **working).run()


try:
    if style == "asyncio":
        asyncio.run(asynchronous(weirline.AsyncClient()))
    else:
        with weirline.Client() as connected:
            blocking(connected)
except weirline.Error as failure:
    say(failure)
    sys.exit(1)
