//! Cuts a file or a request into JSON records: one object, an array, or lines, pretty-printed or not.
//!
//! It is our own because serde_json's stream ends at the first broken record, can't step through an
//! array, and puts no bound on a record's size.

use std::io::{self, BufRead, Read};

use super::BadRecord;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// One record of a file, which may be a whole transcript. Past this, none of it is kept.
pub const RECORD_BYTES: usize = 128 << 20;
/// A longer line is read in pieces.
const PIECE_BYTES: usize = 1 << 20;

/// One top-level value, or one item of a top-level array. It may not be valid JSON.
#[derive(Default)]
pub struct Record {
    pub line: usize,
    pub bytes: Vec<u8>,
    /// The input ended inside it, with no newline, as a file does while it is being written.
    pub cut_short: bool,
    /// It is the first item of a top-level array.
    pub begins_list: bool,
    too_long: bool,
}

pub fn too_long() -> BadRecord {
    BadRecord::new(format!("the record is longer than the limit of {} MiB", RECORD_BYTES >> 20))
}

impl Record {
    /// Its bytes, unless it had too many to keep.
    pub fn checked(&self) -> Result<&[u8], BadRecord> {
        if self.too_long { Err(too_long()) } else { Ok(&self.bytes) }
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.too_long |= self.bytes.len() + bytes.len() > RECORD_BYTES;
        if self.too_long { self.bytes = Vec::new() } else { self.bytes.extend(bytes) }
    }
}

/// It only matches brackets, so a broken record costs its own line and not the rest of the input.
pub struct Records<R> {
    input: R,
    /// A line, or a piece of one.
    line: Vec<u8>,
    line_number: usize,
    position: usize,
    in_array: bool,
    /// The latest record's brackets were left open.
    unclosed: bool,
}

impl<R: BufRead> Records<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), line_number: 0, position: 0, in_array: false, unclosed: false }
    }

    fn line_goes_on(&self) -> bool {
        self.line.len() == PIECE_BYTES && !self.line.ends_with(b"\n")
    }

    fn next_line(&mut self) -> io::Result<bool> {
        let is_new = !self.line_goes_on();
        self.line.clear();
        let more = self.input.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut self.line)? > 0;
        self.line_number += usize::from(is_new);
        // Files that were joined end to end have a mark at each join, where no decoder looks for one.
        self.position =
            if is_new && self.line.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        Ok(more)
    }

    /// Moves to the start of the next record, if there is one, and gives it with no bytes yet.
    fn skip_separators(&mut self) -> io::Result<Option<Record>> {
        let mut record = Record::default();
        loop {
            match self.line.get(self.position).copied() {
                None if self.next_line()? => continue,
                None => return Ok(None),
                Some(b'[') if !self.in_array && self.opens_array() => {
                    (self.in_array, record.begins_list) = (true, true)
                }
                Some(b']') if self.in_array => self.in_array = false,
                Some(byte) if byte.is_ascii_whitespace() || byte == b',' => {}
                Some(_) => return Ok(Some(Record { line: self.line_number, ..record })),
            }
            self.position += 1;
        }
    }

    /// As against a log line such as `[warn] …`.
    fn opens_array(&self) -> bool {
        matches!(self.line[self.position + 1..].trim_ascii_start(), [] | [b'{' | b']', ..])
    }

    fn record(&mut self) -> io::Result<Option<Record>> {
        let Some(mut record) = self.skip_separators()? else { return Ok(None) };
        let indent = self.position;
        let is_object = self.line[self.position] == b'{';
        let (mut brackets, mut is_flat) = (Brackets::default(), false);
        loop {
            let (rest, line_goes_on) = (&self.line[self.position..], self.line_goes_on());
            let end = if is_object { brackets.close_in(rest) } else { (!line_goes_on).then_some(rest.len()) };
            record.extend(&rest[..end.unwrap_or(rest.len())]);
            self.position += end.unwrap_or(rest.len());
            self.unclosed = end.is_none();
            if end.is_some() {
                return Ok(Some(record));
            }
            if line_goes_on {
                self.next_line()?;
                continue;
            }
            // Strings never span lines in JSON.
            brackets = Brackets { depth: brackets.depth, ..Brackets::default() };
            record.cut_short = !rest.ends_with(b"\n");
            // A record that is pretty-printed goes on with a key, a closing bracket or a deeper line.
            // With no indents, only commas tell the items of its lists from records of their own.
            let awaits_item = matches!(record.bytes.trim_ascii_end(), [.., b'[' | b',']);
            let goes_on = self.next_line()?
                && match self.line.trim_ascii_start() {
                    [] | [b'}' | b']', ..] => true,
                    text if self.line.len() - text.len() > indent => true,
                    text => {
                        let is_listed = text.trim_ascii_end().ends_with(b",") && !self.in_array;
                        let is_part = text.starts_with(b"\"") || (awaits_item && (is_flat || is_listed));
                        is_flat = true;
                        is_part
                    }
                };
            if !goes_on {
                return Ok(Some(record));
            }
        }
    }
}

/// How far a file that is still being written has been cut.
#[derive(Default)]
pub struct Progress {
    lines: usize,
    in_array: bool,
}

impl Progress {
    /// The records in `bytes` that no later byte can change, and how many bytes they take.
    pub fn whole_records(&mut self, bytes: &[u8]) -> (Vec<Record>, usize) {
        let mut records = Records { line_number: self.lines, in_array: self.in_array, ..Records::new(bytes) };
        let (mut whole, mut used) = (Vec::new(), 0);
        while let Some(Ok(record)) = records.next() {
            let is_closed = (record.too_long || record.bytes.starts_with(b"{")) && !records.unclosed;
            // Any other record ends where a whole line shows that it does.
            if !is_closed && !records.line.ends_with(b"\n") && !records.line_goes_on() {
                break;
            }
            whole.push(record);
            used = bytes.len() - records.input.len() - (records.line.len() - records.position);
            self.in_array = records.in_array;
        }
        self.lines += bytes[..used].iter().filter(|byte| **byte == b'\n').count();
        (whole, used)
    }
}

/// How far into a record a scan has got.
#[derive(Default)]
struct Brackets {
    depth: usize,
    in_string: bool,
    /// The last byte was a backslash in a string.
    escapes_next: bool,
}

impl Brackets {
    /// Where in `text` the last open bracket closes.
    fn close_in(&mut self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < text.len() {
            if std::mem::take(&mut self.escapes_next) {
                at += 1;
                continue;
            }
            if self.in_string {
                at += memchr::memchr2(b'"', b'\\', &text[at..])?;
            }
            match text[at] {
                b'\\' => self.escapes_next = self.in_string,
                b'"' => self.in_string = !self.in_string,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth == 1 => return Some(at + 1),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
            at += 1;
        }
        None
    }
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
            "[\n{\n\"a\": \"}\\\"\"\n},\n{\n\"b\": [\n{}\n]\n}\n]",
            "{\n\"a\": \"}\\\"\"\n}\n{\n  \"b\": [\n    {}\n  ]\n}",
        ] {
            assert_eq!(Vec::from_iter(cut(layout).into_iter().map(|(_, text)| text)), records, "{layout}");
        }
    }

    #[test]
    fn a_list_with_an_item_on_each_line_stays_in_its_record() {
        assert_eq!(cut("{\"a\": [\n{},\n{}\n]}\n{}\n"), [(1, r#"{"a":[{},{}]}"#.into()), (5, "{}".into())]);
        assert_eq!(cut("{\"a\": [\n{}\n{\"b\": 1,\n{}\n").len(), 4);
    }

    #[test]
    fn a_file_that_grows_by_any_steps_gives_the_same_records() {
        let text = "\u{feff}{\"a\":\"é}\"}\r\n[warn] x\n{\"b\":\n{\"c\":1}\n[\n  {\n    \"d\": {}\n  },\n  {}\n]\n{}";
        let whole = Vec::from_iter(Records::new(text.as_bytes()).flatten().map(|it| (it.line, it.bytes)));
        assert_eq!(whole.len(), 7);
        for step in 1..text.len() {
            let (mut progress, mut start, mut found) = (Progress::default(), 0, Vec::new());
            for end in (0..text.len()).step_by(step).chain([text.len()]) {
                let (records, used) = progress.whole_records(&text.as_bytes()[start..end]);
                found.extend(records.into_iter().map(|it| (it.line, it.bytes)));
                start += used;
            }
            assert_eq!(found, whole, "in steps of {step}");
        }
    }

    #[test]
    fn a_line_reads_the_same_wherever_its_pieces_end() {
        for padding in PIECE_BYTES - 16..PIECE_BYTES {
            let long = format!(r#"{{"a":"{}\"}}\\"}}"#, "x".repeat(padding));
            let text = format!("[{long},{{}}]\n{{}}");
            let found =
                Vec::from_iter(Records::new(text.as_bytes()).flatten().map(|it| (it.line, it.bytes.len())));
            assert_eq!(found, [(1, long.len()), (1, 2), (2, 2)]);
        }
    }

    #[test]
    fn a_record_past_the_limit_is_not_kept_and_costs_no_other() {
        let piece = "x".repeat(PIECE_BYTES);
        let mut input: Box<dyn Read> = Box::new(&b"{\"a\":\""[..]);
        for _ in 0..RECORD_BYTES / PIECE_BYTES {
            input = Box::new(input.chain(piece.as_bytes()));
        }
        let mut records =
            Records::new(io::BufReader::with_capacity(PIECE_BYTES, input.chain(&b"\"}\n{}"[..])));
        let [long, next] = [(); 2].map(|()| records.next().unwrap().unwrap());
        assert!(long.checked().unwrap_err().problem.contains("limit of 128 MiB"));
        assert_eq!((long.bytes.capacity(), next.line, next.checked()), (0, 2, Ok(&b"{}"[..])));
        assert!(records.line.capacity() <= 2 * PIECE_BYTES);
    }

    #[test]
    fn a_broken_line_does_not_swallow_its_neighbours() {
        let found = cut("{\"a\":\"unclosed\n{\"b\":1}\n[warn] noise\n{\"c\":{\n{\"d\":2}\n");
        let lines = Vec::from_iter(found.iter().map(|(line, _)| *line));
        assert_eq!(lines, [1, 2, 3, 4, 5]);
        assert_eq!((found[1].1.as_str(), found[4].1.as_str()), (r#"{"b":1}"#, r#"{"d":2}"#));
    }
}
