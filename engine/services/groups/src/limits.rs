//! The limits of a group. The control state limits how many a tenant has.

use std::ops::RangeInclusive;

/// Of a group's name, a member's id, an instance, a rack, a protocol and an assignor.
pub(crate) const NAME_BYTES: usize = 255;
/// Of a client's id, this much is kept.
pub(crate) const CLIENT_ID_BYTES: usize = 200;
pub(crate) const MEMBERS: usize = 1_000;
pub(crate) const PROTOCOLS: usize = 16;
/// Of one member, with its subscription.
pub(crate) const MEMBER_BYTES: usize = 1 << 20;
pub(crate) const METADATA_BYTES: usize = 4096;
/// The partitions of one request about commits.
pub(crate) const PLACES: usize = 65_536;
pub(crate) const PATTERN_BYTES: usize = 1024;
/// Of the members and commits of one tenant in one cursor group. It also keeps each write within an entry of the log.
pub(crate) const TENANT_BYTES: usize = 32 << 20;
pub(crate) const SESSION_TIMEOUT_MS: RangeInclusive<u32> = 1_000..=1_800_000;
/// Of a share group's own settings. A subscription that is made by hand has wider ones.
pub(crate) const ACK_TIMEOUT_MS: RangeInclusive<u64> = 1_000..=3_600_000;
pub(crate) const ATTEMPTS: RangeInclusive<u32> = 1..=100;
