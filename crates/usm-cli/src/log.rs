//! Allocation logs in RMM's format, `Thread,Time,Action,Pointer,Size,Stream`, read as a stream.

use std::collections::HashMap;
use std::io::Read;

use serde::Serialize;

use crate::rows::Rows;

/// The longest line.
pub const MAX_LINE_BYTES: usize = 4096;
/// The most bytes in blank lines and comments, beyond 16 for each row.
pub const MAX_BLANK_BYTES: usize = 8 << 20;
/// The most that gzip may have shrunk a long log by. Real ones shrink 10 to 20 times.
pub const MAX_EXPANSION: u64 = 200;
/// The most streams.
pub const MAX_STREAMS: usize = 1024;
/// The most blocks that are live at once.
pub const MAX_LIVE_BLOCKS: usize = 1 << 22;
/// The largest block, and the most bytes that are live at once.
pub const MAX_LIVE_BYTES: u64 = 1 << 50;
/// The most lines of text above the header.
pub const MAX_TITLE_LINES: usize = 8;

/// The columns that a replay needs.
const COLUMNS: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];

/// Why a log cannot be replayed.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct LogError {
    /// The line, counted from 1 as an editor does.
    pub line: u64,
    /// What is wrong with it.
    pub cause: String,
}

/// A row that changes what is live.
///
/// Streams are numbered from 0 in order of appearance. So are slots, each of which holds one live
/// block and is used again after its free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are described above")]
pub enum Event {
    /// A block of at least one byte is allocated.
    Allocate {
        slot: usize,
        stream: usize,
        bytes: usize,
    },
    /// A live block is freed.
    Free { slot: usize, stream: usize },
}

/// What the rows read so far amount to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Summary {
    /// All rows: the sum of the next five counts.
    pub events: u64,
    /// Blocks allocated.
    pub allocations: u64,
    /// Blocks freed.
    pub frees: u64,
    /// Allocations and frees of no bytes.
    pub empty_rows: u64,
    /// Allocations that failed in the recorded program.
    pub failed_allocations: u64,
    /// Frees of blocks that the log does not allocate.
    pub unknown_frees: u64,
    /// Streams that allocated or freed a block.
    pub streams: usize,
    /// Blocks not freed.
    pub live_blocks: usize,
    /// Their size.
    pub live_bytes: u64,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: u64,
}

enum Action {
    Allocate,
    Free,
    Failure,
}

struct Block {
    slot: usize,
    bytes: u64,
    line: u64,
}

/// A log that is being read. Its memory grows with the live blocks, not with the rows.
pub struct Log<'a> {
    rows: Rows<'a>,
    /// The positions of [`COLUMNS`], and the number of named columns.
    columns: [usize; 4],
    width: usize,
    live: HashMap<u64, Block>,
    free_slots: Vec<usize>,
    streams: HashMap<u64, usize>,
    summary: Summary,
}

impl<'a> Log<'a> {
    /// Reads the header of a plain or gzipped log.
    pub fn new(input: impl Read + 'a) -> Result<Self, LogError> {
        let mut rows = Rows::new(input).map_err(|error| LogError {
            line: 1,
            cause: format!("cannot be read: {error}"),
        })?;
        let columns = read_header(&mut rows)?;
        let last_named = (0..rows.len()).rfind(|&index| !rows.field(index).is_empty());
        Ok(Self {
            width: last_named.map_or(0, |index| index + 1),
            rows,
            columns,
            live: HashMap::new(),
            free_slots: Vec::new(),
            streams: HashMap::new(),
            summary: Summary::default(),
        })
    }

    /// The line of the last event.
    pub fn line(&self) -> u64 {
        self.rows.line
    }

    /// What has been read so far.
    pub fn summary(&self) -> Summary {
        Summary {
            streams: self.streams.len(),
            live_blocks: self.live.len(),
            ..self.summary
        }
    }

    /// The next event, or `None` at the end. Rows that change nothing are only counted.
    pub fn next_event(&mut self) -> Result<Option<Event>, LogError> {
        while self.rows.advance()? {
            self.rows.split()?;
            let event = self.read_row().map_err(|cause| self.rows.error(cause))?;
            self.summary.events += 1;
            if event.is_some() {
                return Ok(event);
            }
        }
        Ok(None)
    }

    fn read_row(&mut self) -> Result<Option<Event>, String> {
        let (found, width) = (self.rows.len(), self.width);
        if found < width || (width..found).any(|index| !self.rows.field(index).is_empty()) {
            return Err(format!("{found} fields, but the header has {width}"));
        }
        let hexadecimal = "a hexadecimal number or (nil)";
        let action = self.parse(0, parse_action, "allocate, free or allocate failure")?;
        let pointer = self.parse(1, parse_handle, hexadecimal)?;
        let bytes = self.parse(2, parse_size, "a whole number of bytes in plain digits")?;
        let stream = self.parse(3, parse_handle, hexadecimal)?;
        let skipped = match action {
            Action::Allocate if bytes == 0 => &mut self.summary.empty_rows,
            Action::Allocate if pointer != 0 => {
                return self.allocate(pointer, bytes, stream).map(Some);
            }
            Action::Allocate | Action::Failure => &mut self.summary.failed_allocations,
            Action::Free => match self.live.remove(&pointer) {
                Some(block) => return self.free(block, stream).map(Some),
                None if bytes == 0 => &mut self.summary.empty_rows,
                None => &mut self.summary.unknown_frees,
            },
        };
        *skipped += 1;
        Ok(None)
    }

    fn parse<T>(
        &self,
        column: usize,
        parse: fn(&str) -> Option<T>,
        expected: &str,
    ) -> Result<T, String> {
        let (name, text) = (COLUMNS[column], self.rows.field(self.columns[column]));
        parse(&text).ok_or_else(|| format!("{name} is {text:?}, but should be {expected}"))
    }

    fn allocate(&mut self, pointer: u64, bytes: u64, stream: u64) -> Result<Event, String> {
        if let Some(Block { line, .. }) = self.live.get(&pointer) {
            return Err(format!(
                "{pointer:#x} is allocated again, but has not been freed since line {line}"
            ));
        }
        if self.live.len() == MAX_LIVE_BLOCKS {
            return Err(format!(
                "more than the limit of {MAX_LIVE_BLOCKS} live blocks"
            ));
        }
        let summary = &mut self.summary;
        if bytes > MAX_LIVE_BYTES - summary.live_bytes {
            return Err("more than the limit of 1 PiB of live memory".into());
        }
        summary.allocations += 1;
        summary.live_bytes += bytes;
        summary.peak_live_bytes = summary.peak_live_bytes.max(summary.live_bytes);
        let slot = self.free_slots.pop().unwrap_or(self.live.len());
        let line = self.rows.line;
        self.live.insert(pointer, Block { slot, bytes, line });
        Ok(Event::Allocate {
            slot,
            stream: self.number(stream)?,
            bytes: usize::try_from(bytes).map_err(|error| error.to_string())?,
        })
    }

    fn free(&mut self, Block { slot, bytes, .. }: Block, stream: u64) -> Result<Event, String> {
        self.summary.frees += 1;
        self.summary.live_bytes -= bytes;
        self.free_slots.push(slot);
        let stream = self.number(stream)?;
        Ok(Event::Free { slot, stream })
    }

    fn number(&mut self, stream: u64) -> Result<usize, String> {
        let next = self.streams.len();
        match *self.streams.entry(stream).or_insert(next) {
            MAX_STREAMS.. => Err(format!("more than the limit of {MAX_STREAMS} streams")),
            number => Ok(number),
        }
    }
}

/// Finds the header, and in it the delimiter and the columns.
fn read_header(rows: &mut Rows<'_>) -> Result<[usize; 4], LogError> {
    let mut first_line = None;
    for _ in 0..=MAX_TITLE_LINES {
        if !rows.advance()? {
            break;
        }
        first_line.get_or_insert(rows.line);
        for delimiter in *b",;\t" {
            rows.set_delimiter(delimiter);
            if rows.split().is_err() {
                continue;
            }
            let places = COLUMNS.map(|name| {
                let is_it = |&index: &usize| rows.field(index).eq_ignore_ascii_case(name);
                (0..rows.len()).filter(is_it).collect::<Vec<_>>()
            });
            if places.iter().filter(|found| !found.is_empty()).count() < 2 {
                continue;
            }
            return match COLUMNS.iter().zip(&places).find(|(_, at)| at.len() != 1) {
                Some((name, at)) => Err(rows.error(format!(
                    "the header has {} columns named {name}, but should have one",
                    at.len()
                ))),
                None => Ok(places.map(|found| found[0])),
            };
        }
    }
    Err(LogError {
        line: first_line.unwrap_or(1),
        cause: "expected the header Thread,Time,Action,Pointer,Size,Stream".into(),
    })
}

fn parse_action(text: &str) -> Option<Action> {
    let is = |word| text.eq_ignore_ascii_case(word);
    (is("allocate").then_some(Action::Allocate))
        .or(is("free").then_some(Action::Free))
        .or(is("allocate failure").then_some(Action::Failure))
}

/// A pointer or a stream. Only equality matters, so decimal ones may be read as hexadecimal too.
fn parse_handle(text: &str) -> Option<u64> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Some(0);
    }
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    u64::from_str_radix(digits.unwrap_or(whole(text)), 16).ok()
}

fn parse_size(text: &str) -> Option<u64> {
    whole(text).parse().ok()
}

/// Drops a spreadsheet's empty decimals. Three zeros stay, since `1.000` may be a thousand.
fn whole(text: &str) -> &str {
    let mut decimals = [".0", ".00", ",0", ",00"].into_iter();
    let number = decimals.find_map(|zeros| text.strip_suffix(zeros));
    number.unwrap_or(text)
}
