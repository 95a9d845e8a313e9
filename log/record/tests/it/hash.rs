//! The partition hashes never change. The values here were computed with the C implementation of xxHash.

use weirline_record::{PartitionId, identity_hash, partition_for_identity, partition_for_key};

#[test]
fn keys_map_to_their_pinned_partitions() {
    let cases = [
        ("a", [7, 2396, 89_948_374]),
        ("order-42", [4, 3337, 2_238_149_581]),
        ("é€😀", [0, 542, 3_359_967_371]),
        (&"k".repeat(300), [0, 1811, 1_038_423_861]),
    ];
    for (key, expected) in cases {
        assert_eq!([8, 4093, u32::MAX].map(|partitions| partition_for_key(key, partitions).0), expected, "{key}");
    }
}

#[test]
fn identities_short_and_long_have_their_pinned_hashes() {
    let long = "s".repeat(250);
    let cases = [
        ("/shop", "1", 0xd34244d61e3c800d784ed56983262adb, 2006),
        (&long, "12345", 0xbd65688eb793111be7694bd7d3775490, 1896),
        (&long, "123456", 0x53e2f695f9683e93b484698512fb2aa0, 528),
    ];
    for (source, id, hash, partition) in cases {
        assert_eq!(identity_hash(source, id), hash);
        assert_eq!(partition_for_identity(source, id, 4093), PartitionId(partition));
    }
}
