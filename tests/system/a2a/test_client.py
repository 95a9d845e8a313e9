"""The official client's view of an agent on a cluster."""

import asyncio
import itertools
import time
import unittest
import uuid

import httpx
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.types import (
    AuthenticationInfo,
    CancelTaskRequest,
    GetTaskRequest,
    ListTaskPushNotificationConfigsRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageConfiguration,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskPushNotificationConfig,
    TaskState,
)
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError
from cluster import DEADLINE, HTTP_WORKER, NODES, RUST_WORKER, Cluster, end, wait_for
from google.protobuf.json_format import MessageToDict
from receiver import Receiver

TOPIC = "/v1/topics/a2a-tasks.counter"
EVERYTHING = {"*": "publish consume manage"}


def say(text, task_id=None):
    message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)], task_id=task_id)
    return SendMessageRequest(message=message)


def text_of(*owners):
    return "".join(part.text for owner in owners for part in owner.parts)


def counted_to(last):
    return "".join(f"{number} " for number in range(1, last + 1))


async def collect(stream):
    return [item async for item in stream]


async def until_artifact(stream):
    """Reads a stream up to its next artifact, and gives the task's id."""
    while not (item := await anext(stream)).HasField("artifact_update"):
        pass
    return item.artifact_update.task_id


class OfficialClient(unittest.IsolatedAsyncioTestCase):
    @classmethod
    def setUpClass(cls):
        cluster = cls.cluster = Cluster()
        cls.addClassCleanup(cluster.close)
        cluster.start(*NODES)
        cls.owner = cluster.token("acme", EVERYTHING)
        cls.caller = cluster.token("acme", {"a2a.counter": "publish"})
        cls.server = cluster.token("acme", {"a2a.counter": "consume", "a2a-tasks.counter": "consume publish"})
        cluster.call(cls.owner, "PUT", "/v1/agents/counter", {"description": "Counts aloud"}).raise_for_status()
        retries = {"ack_timeout_ms": 3000, "backoff_ms": [100], "max_attempts": 100}
        cluster.call(cls.owner, "PUT", f"{TOPIC}/subscriptions/workers", retries).raise_for_status()

    def setUp(self):
        self.addCleanup(self.clear_away)

    def clear_away(self):
        """Cancels what a test has left, so that the next one's workers are free."""
        for task in self.rpc("ListTasks", {"historyLength": 0})["result"]["tasks"]:
            self.rpc("CancelTask", {"id": task["id"]})

    def rpc(self, method, params):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.cluster.call(self.caller, "POST", "/a2a/counter/?A2A-Version=1.0", call).json()

    def worker(self, *nodes, program=HTTP_WORKER):
        worker = self.cluster.worker(program, self.server, nodes)
        self.addCleanup(end, worker)
        return worker

    async def client(self, node, token=None, **config):
        asyncio.get_running_loop().set_debug(False)
        headers = {"Authorization": f"Bearer {token or self.caller}"}
        http = httpx.AsyncClient(headers=headers, timeout=DEADLINE, trust_env=False)
        self.addAsyncCleanup(http.aclose)
        return await create_client(self.cluster.url(node) + "/a2a/counter", ClientConfig(httpx_client=http, **config))

    async def ended(self, client, task_id):
        """Polls, through any election, until the task is no longer at work."""
        give_up_at = time.monotonic() + DEADLINE
        while True:
            try:
                task = await client.get_task(GetTaskRequest(id=task_id))
                if task.status.state not in (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING):
                    return task
            except A2AClientError as error:
                self.assertIn("503", str(error))
            self.assertLess(time.monotonic(), give_up_at)
            await asyncio.sleep(0.1)

    async def test_another_caller_does_not_find_a_task(self):
        [sent] = await collect((await self.client(1, streaming=False, polling=True)).send_message(say("1")))
        other = await self.client(2, self.cluster.token("acme", {"a2a.counter": "publish"}))
        with self.assertRaises(TaskNotFoundError):
            await other.cancel_task(CancelTaskRequest(id=sent.task.id))
        self.assertEqual((await other.list_tasks(ListTasksRequest())).total_size, 0)
        owner = await self.client(3, self.owner)
        self.assertEqual((await owner.get_task(GetTaskRequest(id=sent.task.id))).id, sent.task.id)

    def test_every_form_that_protobuf_prints_is_read(self):
        options = ("use_integers_for_enums", "preserving_proto_field_name", "always_print_fields_with_no_presence")
        for chosen in itertools.product((False, True), repeat=len(options)):
            form = dict(zip(options, chosen, strict=True))
            with self.subTest(**form):
                request = say("1")
                request.configuration.CopyFrom(SendMessageConfiguration(return_immediately=True, history_length=1))
                task = self.rpc("SendMessage", MessageToDict(request, **form))["result"]["task"]
                self.assertEqual(task["history"][0]["role"], "ROLE_USER")
                listing = ListTasksRequest(context_id=task["contextId"], status=TaskState.TASK_STATE_SUBMITTED)
                self.assertEqual(self.rpc("ListTasks", MessageToDict(listing, **form))["result"]["totalSize"], 1)

    async def test_a_task_runs_to_completion_and_any_node_shows_it(self):
        self.worker(2)
        [answer] = await collect((await self.client(1, streaming=False)).send_message(say("count to 3")))
        self.assertEqual(answer.task.status.state, TaskState.TASK_STATE_COMPLETED)
        self.assertEqual(text_of(*answer.task.artifacts), counted_to(3))
        for node in NODES:
            client = await self.client(node)
            self.assertEqual(await client.get_task(GetTaskRequest(id=answer.task.id)), answer.task)
            listing = ListTasksRequest(context_id=answer.task.context_id, include_artifacts=True)
            self.assertEqual(list((await client.list_tasks(listing)).tasks), [answer.task])

    async def test_a_task_streams_and_asks_for_input_that_another_node_takes(self):
        self.worker(3, program=RUST_WORKER)
        first, question = await collect((await self.client(1)).send_message(say("count")))
        self.assertEqual(question.status_update.status.state, TaskState.TASK_STATE_INPUT_REQUIRED)
        self.assertEqual(text_of(question.status_update.status.message), "How far shall I count?")

        watching = (await self.client(3)).subscribe(SubscribeToTaskRequest(id=first.task.id))
        self.assertEqual((await anext(watching)).task.status, question.status_update.status)
        again, *updates = await collect((await self.client(2)).send_message(say("4", first.task.id)))
        self.assertEqual([text_of(message) for message in again.task.history], ["count", "How far shall I count?", "4"])
        chunks = [update.artifact_update for update in updates if update.HasField("artifact_update")]
        self.assertEqual(text_of(*(chunk.artifact for chunk in chunks[-4:])), counted_to(4))
        self.assertTrue(chunks[-1].last_chunk)
        self.assertEqual(updates[-1].status_update.status.state, TaskState.TASK_STATE_COMPLETED)
        self.assertEqual((await collect(watching))[1:], updates)

    async def test_a_cancel_ends_the_stream_and_frees_the_worker(self):
        self.worker(1)
        stream = (await self.client(2)).send_message(say("100000"))
        task_id, other = await until_artifact(stream), await self.client(3, streaming=False)
        canceled = await other.cancel_task(CancelTaskRequest(id=task_id))
        self.assertEqual(canceled.status.state, TaskState.TASK_STATE_CANCELED)
        self.assertEqual((await collect(stream))[-1].status_update.status, canceled.status)
        with self.assertRaises(TaskNotCancelableError):
            await other.cancel_task(CancelTaskRequest(id=task_id))
        [answer] = await collect(other.send_message(say("1")))
        self.assertEqual(answer.task.status.state, TaskState.TASK_STATE_COMPLETED)
        self.assertEqual(await other.get_task(GetTaskRequest(id=task_id)), canceled)

    async def test_two_workers_share_the_tasks_and_make_the_agent_live(self):
        def is_live():
            return self.cluster.call(self.caller, "GET", "/v1/agents/counter").json()["live"]

        wait_for("no worker", lambda: not is_live())
        self.worker(1), self.worker(1)
        wait_for("a worker", is_live)
        client = await self.client(2)
        streams = [client.send_message(say("100000")) for _ in range(2)]
        for task_id in [await until_artifact(stream) for stream in streams]:
            task = await client.get_task(GetTaskRequest(id=task_id))
            self.assertEqual(task.status.state, TaskState.TASK_STATE_WORKING)
        for stream in streams:
            await stream.aclose()

    def leader_of(self, task_id):
        """The node that leads the partition of a task, if one is known."""
        for state in self.cluster.call(self.owner, "GET", TOPIC).json()["partition_states"]:
            page = self.cluster.call(self.owner, "GET", f"{TOPIC}/partitions/{state['partition']}/events?max=1000")
            if any(stored["event"]["partitionkey"] == task_id for stored in page.json()["events"]):
                return state["leader"]
        raise AssertionError(f"no partition holds {task_id}")

    async def start_at_its_leader(self, request):
        """Gives a node, and the id and stream of a task that it took and whose partition it leads."""
        for node in NODES * 30:
            stream = (await self.client(node)).send_message(request)
            task_id = (await anext(stream)).task.id
            if self.leader_of(task_id) == node:
                return node, task_id, stream
            self.rpc("CancelTask", {"id": task_id})
            await collect(stream)
        raise AssertionError("no task came to lie on the node that took it")

    async def assert_counted_once_on_every_node(self, task_id, last):
        tasks = [await self.ended(await self.client(node), task_id) for node in NODES]
        self.assertEqual(tasks[0].status.state, TaskState.TASK_STATE_COMPLETED)
        self.assertEqual(text_of(*tasks[0].artifacts), counted_to(last))
        self.assertEqual(tasks, [tasks[0]] * len(NODES))

    async def test_a_task_survives_the_kill_of_its_worker_and_of_the_node_that_took_it(self):
        victim, task_id, stream = await self.start_at_its_leader(say("count to 30"))
        others = [node for node in NODES if node != victim]
        worker = self.worker(victim)
        await until_artifact(stream)
        end(worker)
        end(self.cluster.nodes[victim])
        try:
            with self.assertRaises(A2AClientError):
                await collect(stream)
            self.worker(*others)
            await self.ended(await self.client(others[0]), task_id)
        finally:
            self.cluster.start(victim)
        await self.assert_counted_once_on_every_node(task_id, 30)

    async def test_the_rust_worker_and_push_notifications_go_on_without_the_node_that_took_the_task(self):
        receiver = Receiver()
        self.addCleanup(receiver.close)
        victim, task_id, stream = await self.start_at_its_leader(say("count to 30"))
        other = await self.client(victim % len(NODES) + 1)
        credentials = AuthenticationInfo(scheme="Bearer", credentials="for-the-receiver")
        config = TaskPushNotificationConfig(task_id=task_id, url=receiver.url, authentication=credentials)
        await other.create_task_push_notification_config(config)
        self.worker(victim, program=RUST_WORKER)
        await until_artifact(stream)
        await stream.aclose()
        end(self.cluster.nodes[victim])
        try:
            task = await self.ended(other, task_id)
            wait_for("the end", lambda: any(it.status_update.status == task.status for it in receiver.updates))
        finally:
            self.cluster.start(victim)
        await self.assert_counted_once_on_every_node(task_id, 30)
        pushed = {text_of(update.artifact_update.artifact) for update in receiver.updates}
        self.assertEqual(pushed - {""}, {f"{number} " for number in range(1, 31)})
        self.assertEqual(receiver.credentials, {"Bearer for-the-receiver"})

    async def test_another_tenant_sees_none_of_it(self):
        [answer] = await collect((await self.client(1, streaming=False, polling=True)).send_message(say("secret")))
        task_id, token = answer.task.id, self.cluster.token("other", EVERYTHING)
        self.assertEqual(self.cluster.call(token, "GET", "/v1/agents").json(), {"agents": []})
        for path in ("/a2a/counter/.well-known/agent-card.json", f"/v1/agents/counter/tasks/{task_id}", TOPIC):
            self.assertEqual(self.cluster.call(token, "GET", path).status_code, 404, path)

        # An agent of the same name is another agent.
        self.cluster.call(token, "PUT", "/v1/agents/counter", {}).raise_for_status()
        client = await self.client(2, token)
        self.assertEqual((await client.list_tasks(ListTasksRequest())).total_size, 0)
        attempts = [
            client.get_task(GetTaskRequest(id=task_id)),
            client.cancel_task(CancelTaskRequest(id=task_id)),
            client.list_task_push_notification_configs(ListTaskPushNotificationConfigsRequest(task_id=task_id)),
            collect(client.subscribe(SubscribeToTaskRequest(id=task_id))),
            collect(client.send_message(say("1", task_id))),
        ]
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            self.assertIsInstance(outcome, TaskNotFoundError)
        self.assertEqual(await (await self.client(3)).get_task(GetTaskRequest(id=task_id)), answer.task)
