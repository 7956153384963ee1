//! Looks ahead in text whose end may not have come yet.

const MAX_NAME_BYTES: usize = 256;

/// Why the text does not go on as was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Miss {
    /// Only more text can tell.
    Unsure,
    No,
}

pub(super) type Found<T> = Result<T, Miss>;

/// A place in the unread text. Whatever it finds, or is sure not to find, holds however the text goes on.
#[derive(Clone, Copy)]
pub(super) struct Scan<'a> {
    pub rest: &'a str,
    /// No more text will come.
    pub ended: bool,
}

impl<'a> Scan<'a> {
    /// Passes the first of `markers` that comes next.
    pub fn one_of(&mut self, markers: &[&'static str]) -> Found<&'static str> {
        for marker in markers {
            if let Some(rest) = self.rest.strip_prefix(marker) {
                self.rest = rest;
                return Ok(marker);
            }
            if marker.starts_with(self.rest) && !self.ended {
                return Err(Miss::Unsure);
            }
        }
        Err(Miss::No)
    }

    pub fn expect(&mut self, marker: &'static str) -> Found<&mut Self> {
        self.one_of(&[marker])?;
        Ok(self)
    }

    /// Passes one of `markers`, if one comes next.
    pub fn optional(&mut self, markers: &[&'static str]) -> Found<Option<&'static str>> {
        match self.one_of(markers) {
            Err(Miss::No) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Whether one of `markers` comes next.
    pub fn sees(mut self, markers: &[&'static str]) -> Found<bool> {
        Self::succeeds(self.one_of(markers))
    }

    /// Whether something was found, once that is sure.
    pub fn succeeds<T>(found: Found<T>) -> Found<bool> {
        match found {
            Err(Miss::Unsure) => Err(Miss::Unsure),
            found => Ok(found.is_ok()),
        }
    }

    pub fn spaces(&mut self) -> &mut Self {
        self.rest = self.rest.trim_start();
        self
    }

    /// Whether the text ends here for good.
    pub fn is_over(&self) -> bool {
        self.ended && self.rest.is_empty()
    }

    pub fn char(&mut self) -> Found<char> {
        let c = self.rest.chars().next().ok_or(self.ran_out())?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// A short, trimmed text that is not empty, up to a line break or one of the ASCII `stops`.
    pub fn name(&mut self, stops: &str) -> Found<&'a str> {
        let stop = |byte| byte == b'\n' || stops.as_bytes().contains(&byte);
        let Some(length) = self.rest.bytes().take(MAX_NAME_BYTES).position(stop) else {
            return Err(if self.rest.len() < MAX_NAME_BYTES { self.ran_out() } else { Miss::No });
        };
        let (name, rest) = self.rest.split_at(length);
        self.rest = rest;
        Some(name.trim()).filter(|name| !name.is_empty()).ok_or(Miss::No)
    }

    /// A name with no spaces, quotes or brackets in it.
    pub fn identifier(&mut self) -> Found<&'a str> {
        self.name(" \t\r\"'()<>[]{},=")
    }

    fn ran_out(&self) -> Miss {
        if self.ended { Miss::No } else { Miss::Unsure }
    }
}
