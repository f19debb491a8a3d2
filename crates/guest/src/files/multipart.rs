//! Reading `multipart/form-data` from a blocking reader, in bounded memory whatever the input.

use std::io::{self, ErrorKind, Read};

use memchr::memmem;

const BUFFER_SIZE: usize = 128 << 10;
const MAX_HEADERS_SIZE: usize = 32 << 10;

/// A multipart body. Reading it gives the current part's contents.
pub struct Multipart<R> {
    source: R,
    delimiter: Vec<u8>,
    buffer: Vec<u8>,
    /// `buffer[start..end]` is yet to be consumed.
    start: usize,
    end: usize,
}

impl<R: Read> Multipart<R> {
    /// Starts before the first part.
    pub fn new(source: R, boundary: &str) -> Self {
        let delimiter = format!("\r\n--{boundary}").into_bytes();
        let mut buffer = vec![0; BUFFER_SIZE + delimiter.len()];
        // With this line break, the first boundary looks like the others.
        buffer[..2].copy_from_slice(b"\r\n");
        Self { source, delimiter, buffer, start: 0, end: 2 }
    }

    /// Moves to the next part and returns its `Content-Disposition`, or `None` after the last.
    pub fn next_part(&mut self) -> io::Result<Option<String>> {
        io::copy(self, &mut io::sink())?;
        self.start += self.delimiter.len();
        loop {
            let held = &self.buffer[self.start..self.end];
            if held.starts_with(b"--") {
                return Ok(None);
            }
            if let Some(length) = memmem::find(held, b"\r\n\r\n") {
                let headers = str::from_utf8(&held[..length]).map_err(|_| malformed("a part's name is not UTF-8"))?;
                let mut headers = headers.split("\r\n").filter_map(|line| line.split_once(':'));
                let found = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"));
                self.start += length + 4;
                return Ok(Some(found.map_or("", |(_, value)| value).to_owned()));
            }
            if held.len() > MAX_HEADERS_SIZE {
                return Err(malformed("a part's headers are too long"));
            }
            self.fill()?;
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.source.read(&mut self.buffer[self.end..])? {
            0 => return Err(malformed("the body ends before its last boundary")),
            count => self.end += count,
        }
        Ok(())
    }
}

impl<R: Read> Read for Multipart<R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        loop {
            let held = &self.buffer[self.start..self.end.min(self.start + target.len() + self.delimiter.len())];
            // Without a whole delimiter in sight, the last bytes could still be the start of one.
            let certain = held.len().checked_sub(self.delimiter.len()).map(|length| length + 1);
            if let Some(count) = memmem::find(held, &self.delimiter).or(certain) {
                let count = count.min(target.len());
                target[..count].copy_from_slice(&held[..count]);
                self.start += count;
                return Ok(count);
            }
            self.fill()?;
        }
    }
}

fn malformed(message: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message)
}

/// The value of `name` in a header such as `form-data; name="file"; filename="a;b"`.
pub fn parameter(header: &str, name: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (key, after) = rest.split_once(';')?.1.split_once('=')?;
        let mut value = String::new();
        if let Some(quoted) = after.strip_prefix('"') {
            let mut characters = quoted.chars();
            loop {
                match characters.next()? {
                    '"' => break,
                    // Some clients escape backslashes and some do not, so one that escapes nothing is kept.
                    '\\' if characters.as_str().starts_with(['"', '\\']) && characters.as_str() != "\"" => {
                        value.extend(characters.next());
                    }
                    character => value.push(character),
                }
            }
            rest = characters.as_str();
        } else {
            value += after.split(';').next()?.trim();
            rest = after;
        }
        if key.trim().eq_ignore_ascii_case(name) {
            return Some(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Gives at most so many bytes at a time.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let size = buffer.len().min(self.1);
            self.0.read(&mut buffer[..size])
        }
    }

    fn parse(body: &[u8], step: usize) -> io::Result<Vec<(String, String)>> {
        let mut parts = Multipart::new(Trickle(body, step), "bb");
        let mut files = Vec::new();
        while let Some(disposition) = parts.next_part()? {
            files.push((parameter(&disposition, "filename").unwrap(), io::read_to_string(&mut parts)?));
        }
        Ok(files)
    }

    #[test]
    fn parameters_may_be_quoted_or_bare() {
        let header = r#"form-data; filename="a; name=\"b\\c\d"; NAME=file ; last="e\""#;
        assert_eq!(parameter(header, "filename").unwrap(), r#"a; name="b\c\d"#);
        assert_eq!(parameter(header, "name").unwrap(), "file");
        assert_eq!(parameter(header, "last").unwrap(), r"e\");
        assert_eq!(parameter(header, "other"), None);
    }

    #[test]
    fn endless_headers_are_refused() {
        let error = Multipart::new(b"--bb\r\n".chain(io::repeat(b'a')), "bb").next_part().unwrap_err();
        assert!(error.to_string().contains("too long"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn parts_survive_any_split_and_a_cut_is_an_error(
            files in prop::collection::vec(("[a-c/;= é]{1,9}", "(\r\n--b[^b]|\r\n|\r|a|é){0,30}a?"), 0..4),
            step in 1..200usize,
            cut in any::<prop::sample::Index>(),
        ) {
            prop_assume!(files.iter().all(|(_, contents)| !contents.contains("--bb")));
            let part = |(name, contents): &(String, String)| {
                format!("--bb\r\nContent-Disposition: form-data; name=file; filename=\"{name}\"\r\n\r\n{contents}\r\n")
            };
            let body = files.iter().map(part).collect::<String>() + "--bb--";
            prop_assert_eq!(parse(body.as_bytes(), step).unwrap(), files);
            prop_assert!(parse(&body.as_bytes()[..cut.index(body.len())], step).is_err());
        }
    }
}
