//! The CRC-32C of each block in memory, taken once: when it arrives from an origin or a drive.
//!
//! A drive's checksums and a reply's data digest are both made from these, with no second pass
//! over the bytes. So a block that goes bad in memory fails either one.

use super::BLOCK;

/// The polynomial, in the CRC's reflected form: the top bit stands for 1, and the lowest for x³¹.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// What each byte of a CRC adds to the CRC of the same data with one more block after it.
static ONE_BLOCK_ON: [[u32; 256]; 4] = {
    let (mut factor, mut bits) = (1 << 31, 0);
    while bits < BLOCK * 8 {
        (factor, bits) = (times_x(factor), bits + 1);
    }
    let (mut table, mut at) = ([[0; 256]; 4], 0);
    while at < 4 * 256 {
        let (place, byte) = (at / 256, at % 256);
        table[place][byte] = product((byte as u32) << (8 * place), factor);
        at += 1;
    }
    table
};

/// That of a block of zeros.
pub const OF_ZEROS: u32 = {
    let (mut state, mut bits) = (u32::MAX, 0);
    while bits < BLOCK * 8 {
        (state, bits) = (times_x(state), bits + 1);
    }
    !state
};

const fn times_x(value: u32) -> u32 {
    (value >> 1) ^ ((value & 1) * POLYNOMIAL)
}

const fn product(mut left: u32, mut right: u32) -> u32 {
    let mut sum = 0;
    while left != 0 {
        sum ^= (left >> 31) * right;
        (left, right) = (left << 1, times_x(right));
    }
    sum
}

#[inline]
pub fn of_blocks(data: &[u8]) -> impl Iterator<Item = u32> {
    data.chunks_exact(BLOCK).map(of_block)
}

#[inline]
fn of_block(block: &[u8]) -> u32 {
    // Without AVX-512, crc-fast takes twice as long over a block that is not in the CPU's caches.
    #[cfg(target_arch = "x86_64")]
    if !(is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("vpclmulqdq")) {
        return crc32c::crc32c(block);
    }
    crc_fast::crc32_iscsi(block)
}

/// The CRC of some data and then a block, from that of each. No data has the CRC 0.
#[inline]
pub fn append(data: u32, block: u32) -> u32 {
    let parts = ONE_BLOCK_ON.iter().zip(data.to_le_bytes());
    parts.fold(block, |sum, (table, byte)| sum ^ table[usize::from(byte)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crcs_of_blocks_add_up_to_that_of_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        for blocks in [0, 1, 2, 3, 32, 255, 256] {
            let mut data = vec![0; blocks * BLOCK];
            random.fill(&mut data);
            let whole = crc_fast::crc32_iscsi(&data);
            assert_eq!(of_blocks(&data).fold(0, append), whole);
        }
        assert_eq!(OF_ZEROS, crc_fast::crc32_iscsi(&[0; BLOCK]));
    }
}
