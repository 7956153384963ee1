//! What a process holds of each GPU, from the performance counters that the Task Manager shows.

use std::ptr::{null, null_mut};
use windows_sys::Win32::System::Performance::{
    PDH_FMT_COUNTERVALUE_ITEM_W as Item, PDH_FMT_LARGE, PDH_HQUERY, PDH_MORE_DATA, PdhAddEnglishCounterW,
    PdhCloseQuery, PdhCollectQueryData, PdhGetFormattedCounterArrayW, PdhOpenQueryW,
};

/// The bytes of VRAM that a process holds on each card that it has open, whoever made the card.
pub fn vram_by_card(pid: u32) -> Vec<u64> {
    let mut query = null_mut();
    // SAFETY: a query of live data names no file. It is closed once, after its last use.
    unsafe {
        if PdhOpenQueryW(null(), 0, &mut query) != 0 {
            return Vec::new();
        }
        let bytes = read(query, &format!("\\GPU Process Memory(pid_{pid}_*)\\Dedicated Usage"));
        PdhCloseQuery(query);
        bytes.unwrap_or_default()
    }
}

/// The value of each instance of a counter.
///
/// # Safety
/// The query must be open.
unsafe fn read(query: PDH_HQUERY, path: &str) -> Option<Vec<u64>> {
    let path: Vec<u16> = path.encode_utf16().chain([0]).collect();
    let (mut counter, mut bytes, mut count) = (null_mut(), 0, 0);
    // SAFETY: the path ends in a zero. The first call for the items gives their size, with that of their names, and
    // the second fills `count` of them in a buffer of that size.
    unsafe {
        (PdhAddEnglishCounterW(query, path.as_ptr(), 0, &mut counter) == 0).then_some(())?;
        (PdhCollectQueryData(query) == 0).then_some(())?;
        let asked = PdhGetFormattedCounterArrayW(counter, PDH_FMT_LARGE, &mut bytes, &mut count, null_mut());
        (asked == PDH_MORE_DATA).then_some(())?;
        let mut items = vec![Item::default(); (bytes as usize).div_ceil(size_of::<Item>())];
        let filled = PdhGetFormattedCounterArrayW(counter, PDH_FMT_LARGE, &mut bytes, &mut count, items.as_mut_ptr());
        (filled == 0)
            .then(|| items[..count as usize].iter().map(|it| it.FmtValue.Anonymous.largeValue as u64).collect())
    }
}
