//! Third parties implement `docs/wire-protocol.md`, so its numbers and examples must be the codec's.

use weirline_record::{Offset, PartitionId, TopicId};
use weirline_wire::*;

use crate::generate::encoded;

const PAGE: &str = include_str!("../../../../docs/wire-protocol.md");

#[test]
fn every_error_number_is_documented_under_its_name() {
    for code in Code::ALL {
        assert!(PAGE.contains(&format!("| {} | `{}` |", code.number(), code.name())), "{code:?}");
    }
}

#[test]
fn the_examples_are_what_the_codec_writes() {
    let publish = ClientFrame::Publish {
        request: 2,
        topic: TopicId(5),
        partition: PartitionId(3),
        batch: vec![0; 100].into(),
        may_schedule: false,
    };
    let published = ServerFrame::Published {
        request: 2,
        placement: Placement { offset: Offset(9), positions: vec![], scheduled: vec![], grown: None },
    };
    let examples = [
        encoded(|outbox| ClientFrame::Hello { token: None, tenant: None }.encode(outbox)),
        encoded(|outbox| ClientFrame::Lookup { request: 1, topic: "orders".into(), consuming: false }.encode(outbox)),
        encoded(|outbox| publish.encode(outbox)).slice(..Header::BYTES + ClientFrame::PUBLISH_FIELDS_BYTES),
        encoded(|outbox| published.encode(outbox)),
    ];
    let page = PAGE.replace(' ', "");
    for example in examples {
        let hex: String = example.iter().map(|byte| format!("{byte:02x}")).collect();
        assert!(page.contains(&hex), "{hex}");
    }
}
