//! A quick 64-bit hash that finds accidents, not forgeries. Stored files depend on it, so it never changes.

/// Hashes a sequence of byte strings.
#[derive(Default)]
pub(crate) struct Hasher {
    lanes: [u64; 4],
}

/// For a fixed `word` this is a bijection, and so it is for a fixed `lane`: a change in one word always shows.
fn mix(lane: u64, word: u64) -> u64 {
    let product = (lane ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

impl Hasher {
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        let (blocks, rest) = bytes.as_chunks::<32>();
        let mut last = [0; 32];
        last[..rest.len()].copy_from_slice(rest);
        for block in blocks.iter().chain([&last]) {
            for (lane, word) in self.lanes.iter_mut().zip(block.as_chunks().0) {
                *lane = mix(*lane, u64::from_le_bytes(*word));
            }
        }
        self.lanes[0] = mix(self.lanes[0], bytes.len() as u64);
    }

    pub(crate) fn finish(&self) -> u64 {
        self.lanes.iter().fold(0, |sum, &lane| mix(sum, lane))
    }
}

pub(crate) fn of_bytes(bytes: &[u8]) -> u64 {
    let mut hasher = Hasher::default();
    hasher.write(bytes);
    hasher.finish()
}

pub(crate) fn of_floats(values: &[f32]) -> u64 {
    of_bytes(values.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().as_flattened())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_bit_and_the_length_count() {
        let mut seen = std::collections::HashSet::from([super::of_bytes(&[0; 70]), super::of_bytes(&[0; 71])]);
        for bit in 0..70 * 8 {
            let mut bytes = [0; 70];
            bytes[bit / 8] = 1 << (bit % 8);
            seen.insert(super::of_bytes(&bytes));
        }
        assert_eq!(seen.len(), 2 + 70 * 8);
    }
}
