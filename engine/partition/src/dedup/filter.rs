//! A split-block Bloom filter of identities: 2 bytes for each, and one cache line for a look-up.
//!
//! It passes every identity that it holds, and between one and two in a thousand of the others. Its bits are stored.

pub(super) const FILTER_BLOCK_BYTES: usize = 32;
const IDS_A_BLOCK: u64 = 16;

pub(super) struct Filter(pub(super) Vec<u8>);

/// Spreads identities evenly over `count` places, in their order.
pub(super) fn place_of(identity: u128, count: u64) -> u64 {
    (((identity >> 64) * u128::from(count)) >> 64) as u64
}

/// One bit in each 32 of a block. The lowest bits of an identity choose its partition, so they are left out.
fn bits_of(identity: u128) -> impl Iterator<Item = usize> {
    (0..8).map(move |word| word * 32 + (identity as u64 >> (24 + 5 * word) & 31) as usize)
}

impl Filter {
    pub(super) fn bytes_for(ids: u64) -> usize {
        ids.div_ceil(IDS_A_BLOCK).max(1) as usize * FILTER_BLOCK_BYTES
    }

    pub(super) fn for_ids(ids: u64) -> Filter {
        Filter(vec![0; Filter::bytes_for(ids)])
    }

    fn block_start(&self, identity: u128) -> usize {
        place_of(identity, (self.0.len() / FILTER_BLOCK_BYTES) as u64) as usize * FILTER_BLOCK_BYTES
    }

    pub(super) fn insert(&mut self, identity: u128) {
        let start = self.block_start(identity);
        bits_of(identity).for_each(|bit| self.0[start + bit / 8] |= 1 << (bit % 8));
    }

    pub(super) fn may_hold(&self, identity: u128) -> bool {
        let block = &self.0[self.block_start(identity)..][..FILTER_BLOCK_BYTES];
        // Without a branch for each bit, so that the cache misses of several identities overlap.
        bits_of(identity).fold(1, |all, bit| all & block[bit / 8] >> (bit % 8)) == 1
    }
}
