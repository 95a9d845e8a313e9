"""A classic group's life in every version of its requests that the node lists, encoded by kafka-python."""

from kafka.protocol import admin, consumer, metadata
from support import Test
from wire import Wire

NEWEST = {
    "FindCoordinator": 6,
    "JoinGroup": 9,
    "SyncGroup": 5,
    "Heartbeat": 4,
    "LeaveGroup": 5,
    "OffsetCommit": 9,
    "OffsetFetch": 9,
    "ListGroups": 5,
    "DescribeGroups": 6,
    "DeleteGroups": 2,
}
OLDEST = {"OffsetCommit": 2, "OffsetFetch": 1}
OFFSET_METADATA_TOO_LARGE, ILLEGAL_GENERATION, MEMBER_ID_REQUIRED = 12, 22, 79


def message(name):
    return next(getattr(module, name) for module in (consumer, admin, metadata) if hasattr(module, name))


class Versions(Test):
    def test_every_version_is_answered_in_its_own_form(self):
        node = self.node("[groups]\ninitial_delay_ms = 0\n")
        node.topic("t")
        for version in range(max(NEWEST.values()) + 1):
            with self.subTest(version):
                self.live(Wire(self, node.kafka), version)

    def live(self, wire, version):
        def ask(api, **fields):
            own = max(OLDEST.get(api, 0), min(version, NEWEST[api]))
            request = message(f"{api}Request")(version=own, **fields)
            request.with_header(7)
            wire.socket.sendall(request.encode(header=True, framed=True))
            return message(f"{api}Response").decode(wire.frame(), version=own, header=True)

        def commit(generation, note):
            topic = message("OffsetCommitRequest").OffsetCommitRequestTopic
            partition = topic.OffsetCommitRequestPartition(committed_offset=3, committed_metadata=note)
            topics = [topic(name="t", partitions=[partition])]
            answer = ask("OffsetCommit", **member, generation_id_or_member_epoch=generation, topics=topics)
            return answer.topics[0].partitions[0].error_code

        found = ask("FindCoordinator", **({"key": "g"} if version < 4 else {"coordinator_keys": ["g"]}))
        self.assertEqual((found if version < 4 else found.coordinators[0]).node_id, 1000)

        protocols = [message("JoinGroupRequest").JoinGroupRequestProtocol(name="p", metadata=b"mine")]
        join = {"group_id": "g", "session_timeout_ms": 60_000, "protocol_type": "any", "protocols": protocols}
        joined = ask("JoinGroup", **join)
        if version >= 4:
            self.assertEqual(joined.error_code, MEMBER_ID_REQUIRED)
            joined = ask("JoinGroup", **join, member_id=joined.member_id)
        self.assertEqual([(it.member_id, it.metadata) for it in joined.members], [(joined.leader, b"mine")])
        member, generation = {"group_id": "g", "member_id": joined.member_id}, joined.generation_id
        given = [message("SyncGroupRequest").SyncGroupRequestAssignment(member_id=joined.member_id, assignment=b"all")]
        self.assertEqual(ask("SyncGroup", **member, generation_id=generation, assignments=given).assignment, b"all")
        self.assertEqual(ask("Heartbeat", **member, generation_id=generation).error_code, 0)

        codes = [commit(generation, "noted"), commit(generation + 1, ""), commit(generation, "x" * 5000)]
        self.assertEqual(codes, [0, ILLEGAL_GENERATION, OFFSET_METADATA_TOO_LARGE])
        fetch = message("OffsetFetchRequest")
        if version < 8:
            wanted = [fetch.OffsetFetchRequestTopic(name="t", partition_indexes=[0, 1, 0])]
            fetched = ask("OffsetFetch", group_id="g", topics=wanted)
        else:
            wanted = [fetch.OffsetFetchRequestGroup.OffsetFetchRequestTopics(name="t", partition_indexes=[0, 1, 0])]
            fetched = ask("OffsetFetch", groups=[fetch.OffsetFetchRequestGroup(group_id="g", topics=wanted)]).groups[0]
        commits = [(it.committed_offset, it.metadata) for it in fetched.topics[0].partitions]
        self.assertEqual(commits, [(3, "noted"), (-1, "")])

        self.assertEqual([(it.group_id, it.protocol_type) for it in ask("ListGroups").groups], [("g", "any")])
        group, missing = ask("DescribeGroups", groups=["g", "missing"]).groups
        self.assertEqual((group.group_state, missing.group_state), ("Stable", "Dead"))
        self.assertEqual([(it.member_metadata, it.member_assignment) for it in group.members], [(b"mine", b"all")])
        leaving = [message("LeaveGroupRequest").MemberIdentity(member_id=joined.member_id)]
        ask("LeaveGroup", **(member if version < 3 else {"group_id": "g", "members": leaving}))
        self.assertEqual(ask("DeleteGroups", groups_names=["g"]).results[0].error_code, 0)
