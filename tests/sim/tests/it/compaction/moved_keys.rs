//! Keys that have events in several partitions: after a growth, or once their hash has changed.

use weirline_broker::planted_in_compaction::DROP_DELETIONS_UNASKED;
use weirline_record::{KeyHasher, partition_for_key};

use super::*;

#[test]
fn key_is_found_right_after_a_growth_and_its_old_partition_lets_go_of_it() {
    let world = compacted(3, json!({"partitions": 2, "delete_retention_ms": 1_000}));
    write(&world, 0..60, |id| id);
    for (partitions, base) in [(3, 100), (5, 200)] {
        put(&world, json!({"partitions": partitions})).unwrap();
        assert_eq!([50, 59].map(|key| get(&world, 3, key)), [Some(50), Some(59)]);
        publish(&world, 2, (0..20).map(|key| value(base + key, key)));
        assert!((0..20).all(|key| get(&world, 3, key) == Some(base + key)));
    }
    publish(&world, 2, (10..40).map(|key| deletion(300 + key, key)));
    assert!((10..40).all(|key| get(&world, 1, key).is_none()));
    await_ids(&world, 1, &Vec::from_iter((40..60).chain(200..210)));
    let expected = |key| if key < 10 { Some(200 + key) } else { Some(key).filter(|_| key >= 40) };
    assert!((0..60).all(|key| get(&world, 2, key) == expected(key)));
}

#[test]
fn deletion_stays_while_another_partition_has_an_earlier_value() {
    let is_moved =
        |key: &u32| partition_for_key(&key.to_string(), 2) != KeyHasher::Crc32.partition(key.to_string().as_bytes(), 2);
    let key = (0..).find(is_moved).unwrap();
    let scenario = || {
        let world = compacted(1, json!({"partitions": 2, "delete_retention_ms": 0}));
        publish(&world, 1, [value(0, key)]);
        put(&world, json!({"key_hash": "crc32"})).unwrap();
        assert_eq!(get(&world, 1, key), Some(0));
        world.run_for(SECOND);
        publish(&world, 1, [value(1, key)]);
        assert_eq!(get(&world, 1, key), Some(1));
        publish(&world, 1, [deletion(2, key)]);
        world.run_for(SECOND * 10);
        (get(&world, 1, key), ids(&world, 1))
    };
    assert_eq!(without_and_with(&DROP_DELETIONS_UNASKED, scenario), [(None, vec![0, 2]), (Some(0), vec![0])]);
}
