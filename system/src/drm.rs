//! A process's VRAM on AMD's and Intel's cards under Linux, as the kernel's "DRM client usage stats" tell it.

use std::collections::BTreeMap;

/// What amdgpu, xe and i915 call a card's own memory, and the name that amdgpu had before Linux 6.11.
const KEYS: [&str; 4] = ["drm-resident-vram", "drm-resident-vram0", "drm-resident-local0", "drm-memory-vram"];

/// The card, the client and the bytes that a descriptor's text names.
fn client(text: &str) -> Option<((String, String), u64)> {
    let field = |key: &str| text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()));
    let size = KEYS.into_iter().find_map(field)?;
    let (number, unit) = size.split_once(' ').unwrap_or((size, ""));
    let bytes =
        number.parse::<u64>().ok()?.checked_mul(1 << (10 * ["", "KiB", "MiB"].iter().position(|&it| it == unit)?))?;
    Some(((field("drm-pdev")?.into(), field("drm-client-id")?.into()), bytes))
}

/// Several descriptors may stand for one client.
fn by_card(texts: impl Iterator<Item = String>) -> Vec<u64> {
    let mut cards = BTreeMap::<_, u64>::new();
    for ((card, _), bytes) in texts.filter_map(|text| client(&text)).collect::<BTreeMap<_, _>>() {
        *cards.entry(card).or_default() += bytes;
    }
    cards.into_values().collect()
}

/// The bytes of VRAM that a process holds on each card for which the system tells it.
pub fn vram_by_card(pid: u32) -> Vec<u64> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    by_card(descriptors.filter_map(|entry| std::fs::read_to_string(entry.path()).ok()))
}

#[test]
fn each_client_counts_once_on_its_card() {
    let text = |card: u8, id: u8, sizes: &str| {
        format!("pos:\t0\ndrm-client-id:\t{id}\ndrm-pdev:\t0000:0{card}:00.0\n{sizes}\n")
    };
    let amd = text(3, 7, "drm-memory-vram:\t2048 KiB\ndrm-resident-vram:\t2 MiB\ndrm-resident-gtt:\t9 MiB");
    let others = [text(3, 8, "drm-memory-vram:\t4 KiB"), text(1, 9, "drm-resident-vram0:\t512"), "pos:\t0\n".into()];
    assert_eq!(by_card([amd.clone(), amd].into_iter().chain(others)), [512, (2 << 20) + 4096]);
}
