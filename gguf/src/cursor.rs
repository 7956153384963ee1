//! The numbers and strings that a header is made of.

// Far above any real file (the largest vocabularies take 16 MiB), and low enough that a damaged count in a file of
// many gigabytes cannot exhaust memory.
const MAX_HEADER_BYTES: usize = 96 << 20;
/// In all arrays together. Whoever reads one may widen each byte of it to many.
const MAX_ITEMS: u64 = 1 << 22;
const MAX_NAME_BYTES: usize = 1024;

pub(crate) fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

/// A position in a header. Every read is checked against the bytes that are left.
pub(crate) struct Cursor<'a> {
    file: &'a [u8],
    pub(crate) position: usize,
    /// Those of the arrays so far.
    items: u64,
}

impl<'a> Cursor<'a> {
    pub(crate) fn at(file: &'a [u8], position: usize) -> Self {
        Self { file, position, items: 0 }
    }

    /// Checks that `count` items of `size` bytes are left, and gives their length.
    fn require(&self, count: u64, size: usize) -> Result<usize, String> {
        let end = self.position as u128 + u128::from(count) * size as u128;
        if end > MAX_HEADER_BYTES as u128 {
            Err(format!("the header is damaged: a length of {count} before byte {} is too large", self.position))
        } else if end > self.file.len() as u128 {
            Err(format!("the file is cut short inside its header, after {} bytes; download it again", self.file.len()))
        } else {
            Ok(end as usize - self.position)
        }
    }

    pub(crate) fn take(&mut self, count: u64, size: usize) -> Result<&'a [u8], String> {
        let bytes = &self.file[self.position..][..self.require(count, size)?];
        self.position += bytes.len();
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        self.take(1, N).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    pub(crate) fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    /// The length of an array.
    pub(crate) fn count(&mut self) -> Result<u64, String> {
        let count = self.u64()?;
        self.items = self.items.saturating_add(count);
        if self.items > MAX_ITEMS {
            return Err(format!("the header is damaged: an array of {count} items is too large"));
        }
        Ok(count)
    }

    pub(crate) fn text(&mut self) -> Result<&'a str, String> {
        let (len, start) = (self.u64()?, self.position);
        str::from_utf8(self.take(len, 1)?)
            .map_err(|_| format!("the header is damaged: the string at byte {start} is not UTF-8"))
    }

    /// A key or a tensor's name, which is safe to print.
    pub(crate) fn name(&mut self) -> Result<&'a str, String> {
        let (start, name) = (self.position, self.text()?);
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            return Err(format!("the header is damaged: the name at byte {start} is empty, too long or unprintable"));
        }
        Ok(name)
    }
}
