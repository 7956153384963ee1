//! The text that people give a program: UTF-8, or the UTF-16 with a byte order mark that Windows writes.

use encoding_rs::{Decoder, UTF_8};
use std::io::{self, BufRead, Bytes};
use std::path::Path;

/// UTF-16 that lacks its mark is valid UTF-8 too, but for the zeros that no text has.
fn checked(text: String, malformed: bool) -> io::Result<String> {
    if malformed || text.contains('\0') {
        let problem = "it is neither UTF-8 text nor UTF-16 with a byte order mark; save it as UTF-8";
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    Ok(text)
}

/// The text of some bytes, without a byte order mark. Line ends stay as they are.
pub fn decode_text(bytes: &[u8]) -> io::Result<String> {
    let (text, _, malformed) = UTF_8.decode(bytes);
    checked(text.into_owned(), malformed)
}

/// The text of a file, as [`decode_text`] reads it. The error does not name the file.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    decode_text(&std::fs::read(path)?)
}

/// The lines of a stream with their ends, as [`decode_text`] reads them. Each comes as soon as it is whole, and one
/// that is malformed does not spoil the next.
pub struct TextLines<R> {
    bytes: Bytes<R>,
    /// None after the stream's end.
    decoder: Option<Decoder>,
}

impl<R: BufRead> TextLines<R> {
    /// Reads from the start of a stream.
    pub fn new(input: R) -> Self {
        Self { bytes: input.bytes(), decoder: Some(UTF_8.new_decoder()) }
    }
}

impl<R: BufRead> Iterator for TextLines<R> {
    type Item = io::Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let (mut line, mut malformed) = (String::new(), false);
        while let Some(decoder) = self.decoder.as_mut().filter(|_| !line.ends_with('\n')) {
            let byte = match self.bytes.next().transpose() {
                Ok(byte) => byte,
                Err(cause) => return Some(Err(cause)),
            };
            let mut piece = [0; 32];
            let (_, _, len, replaced) = decoder.decode_to_utf8(byte.as_slice(), &mut piece, byte.is_none());
            line += &String::from_utf8_lossy(&piece[..len]);
            malformed |= replaced;
            self.decoder.take_if(|_| byte.is_none());
        }
        (!line.is_empty()).then(|| checked(line, malformed))
    }
}

#[test]
fn a_file_and_a_stream_read_alike_in_each_encoding() {
    // The code of the second character has the byte of a line's end in it.
    let text = "é\u{10a} 😀\r\n\nlast";
    let wide = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [text.into(), format!("\u{feff}{text}").into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        assert_eq!(decode_text(&bytes).unwrap(), text);
        assert!(TextLines::new(&bytes[..]).map(Result::unwrap).eq(text.split_inclusive('\n')));
    }
    for bytes in [&b"caf\xe9"[..], b"h\0i\0"] {
        assert!(decode_text(bytes).is_err());
        let stream = [bytes, b"\nnext"].concat();
        assert_eq!(TextLines::new(&stream[..]).map(Result::ok).collect::<Vec<_>>(), [None, Some("next".into())]);
    }
}
