//! Cuts a file or a request into JSON records: one object, an array, or lines, pretty-printed or not.

use std::io::{self, BufRead};

use super::BYTE_ORDER_MARK;

/// One top-level value, or one item of a top-level array. It may not be valid JSON.
pub struct Record {
    pub line: usize,
    pub bytes: Vec<u8>,
    /// The input ended inside it, with no newline, as a file does while it is being written.
    pub cut_short: bool,
}

/// It only matches brackets, so a broken record costs its own line and not the rest of the input.
pub struct Records<R> {
    input: R,
    line: Vec<u8>,
    line_number: usize,
    position: usize,
    in_array: bool,
}

impl<R: BufRead> Records<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), line_number: 0, position: 0, in_array: false }
    }

    fn next_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        let more = self.input.read_until(b'\n', &mut self.line)? > 0;
        self.line_number += 1;
        // Files that were joined end to end have a mark at each join.
        self.position = if self.line.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        Ok(more)
    }

    /// Moves to the start of the next record, if there is one.
    fn skip_separators(&mut self) -> io::Result<bool> {
        loop {
            match self.line.get(self.position).copied() {
                None if self.next_line()? => continue,
                None => return Ok(false),
                Some(b'[') if !self.in_array && self.opens_array() => self.in_array = true,
                Some(b']') if self.in_array => self.in_array = false,
                Some(byte) if byte.is_ascii_whitespace() || byte == b',' => {}
                Some(_) => return Ok(true),
            }
            self.position += 1;
        }
    }

    /// As against a log line such as `[warn] …`.
    fn opens_array(&self) -> bool {
        matches!(self.line[self.position + 1..].trim_ascii_start(), [] | [b'{' | b']', ..])
    }

    fn record(&mut self) -> io::Result<Option<Record>> {
        if !self.skip_separators()? {
            return Ok(None);
        }
        let mut record = Record { line: self.line_number, bytes: Vec::new(), cut_short: false };
        let indent = self.position;
        let mut depth = 0;
        loop {
            let rest = &self.line[self.position..];
            let is_object = depth > 0 || rest.starts_with(b"{");
            let end = if is_object { closing(rest, &mut depth) } else { Some(rest.len()) };
            record.bytes.extend(&rest[..end.unwrap_or(rest.len())]);
            self.position += end.unwrap_or(rest.len());
            if end.is_some() {
                return Ok(Some(record));
            }
            record.cut_short = !rest.ends_with(b"\n");
            // A record that is pretty-printed goes on with a key, a closing bracket or a deeper line.
            let goes_on = self.next_line()?
                && match self.line.trim_ascii_start() {
                    [] | [b'"' | b'}' | b']', ..] => true,
                    text => self.line.len() - text.len() > indent,
                };
            if !goes_on {
                return Ok(Some(record));
            }
        }
    }
}

/// Where in `line` the brackets that are open close. Strings never span lines in JSON.
fn closing(line: &[u8], depth: &mut usize) -> Option<usize> {
    let mut at = 0;
    while let Some(byte) = line.get(at) {
        at += 1;
        match byte {
            b'"' => loop {
                at += line.get(at..)?.iter().position(|byte| matches!(byte, b'"' | b'\\'))? + 1;
                if line[at - 1] == b'"' {
                    break;
                }
                at += 1;
            },
            b'{' | b'[' => *depth += 1,
            b'}' | b']' if *depth == 1 => return Some(at),
            b'}' | b']' => *depth -= 1,
            _ => {}
        }
    }
    None
}

impl<R: BufRead> Iterator for Records<R> {
    type Item = io::Result<Record>;
    fn next(&mut self) -> Option<Self::Item> {
        self.record().transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(text: &str) -> Vec<(usize, String)> {
        let compact = |bytes: &[u8]| String::from_utf8_lossy(bytes).split_whitespace().collect();
        Records::new(text.as_bytes()).flatten().map(|record| (record.line, compact(&record.bytes))).collect()
    }

    #[test]
    fn every_layout_gives_the_same_records() {
        let records = [r#"{"a":"}\""}"#, r#"{"b":[{}]}"#];
        for layout in [
            "{\"a\":\"}\\\"\"}\n{\"b\":[{}]}\n",
            "\u{feff}{\"a\":\"}\\\"\"}\r\n\r\n{\"b\":[{}]}",
            "[{\"a\":\"}\\\"\"},{\"b\":[{}]}]",
            "[\n  {\n    \"a\": \"}\\\"\"\n  },\n  {\n    \"b\": [\n      {}\n    ]\n  }\n]\n",
            "{\n\"a\": \"}\\\"\"\n}\n{\n  \"b\": [\n    {}\n  ]\n}",
        ] {
            assert_eq!(Vec::from_iter(cut(layout).into_iter().map(|(_, text)| text)), records, "{layout}");
        }
    }

    #[test]
    fn a_broken_line_does_not_swallow_its_neighbours() {
        let found = cut("{\"a\":\"unclosed\n{\"b\":1}\n[warn] noise\n{\"c\":{\n{\"d\":2}\n");
        let lines = Vec::from_iter(found.iter().map(|(line, _)| *line));
        assert_eq!(lines, [1, 2, 3, 4, 5]);
        assert_eq!((found[1].1.as_str(), found[4].1.as_str()), (r#"{"b":1}"#, r#"{"d":2}"#));
    }
}
