//! A log's bytes as rows of fields, each with its true line number.
//!
//! Lines are split here and not by the CSV parser, which neither bounds them nor counts blank ones.

use std::io::{BufRead, BufReader, Read, Take};

use csv_core::{ReadRecordResult, ReaderBuilder};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::log::{LogError, MAX_BLANK_BYTES, MAX_EXPANSION, MAX_LINE_BYTES};

/// What each row adds to the allowance of blank lines, so that a long log may be double-spaced.
const BLANK_BYTES_PER_ROW: usize = 16;
/// How much may be unpacked before [`MAX_EXPANSION`] applies.
const UNPACKED_FREELY: u64 = 32 << 20;

/// A gzip stream that is not a bomb.
struct Unpacked<R> {
    /// `Take` counts the packed bytes, down from `u64::MAX`.
    gzip: MultiGzDecoder<BufReader<Take<R>>>,
    bytes: u64,
}

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let packed = u64::MAX - self.gzip.get_ref().get_ref().limit();
        if self.bytes > UNPACKED_FREELY.max(packed.saturating_mul(MAX_EXPANSION)) {
            return Err(std::io::Error::other(format!(
                "it unpacks to over {MAX_EXPANSION} times its size; if that is right, unpack it first"
            )));
        }
        (self.gzip.read(buffer)).inspect(|&read| self.bytes += read as u64)
    }
}

pub(crate) struct Rows<'a> {
    input: Box<dyn BufRead + 'a>,
    /// The number of the line in `text`.
    pub(crate) line: u64,
    text: Vec<u8>,
    /// A line feed that comes next belongs to the last line.
    is_after_return: bool,
    blank_allowance: usize,
    parser: csv_core::Reader,
    /// The fields without their quotes, and where each of the first `count` ends.
    fields: Vec<u8>,
    ends: Vec<usize>,
    count: usize,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(mut input: impl Read + 'a) -> std::io::Result<Self> {
        let mut magic = Vec::new();
        input.by_ref().take(2).read_to_end(&mut magic)?;
        let is_gzip = magic == [0x1f, 0x8b];
        let input = std::io::Cursor::new(magic).chain(input);
        let bytes: Box<dyn Read> = match is_gzip {
            true => Box::new(Unpacked {
                gzip: MultiGzDecoder::new(BufReader::new(input.take(u64::MAX))),
                bytes: 0,
            }),
            false => Box::new(input),
        };
        let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes);
        Ok(Self {
            input: Box::new(BufReader::new(text)),
            line: 0,
            text: Vec::new(),
            is_after_return: false,
            blank_allowance: MAX_BLANK_BYTES,
            parser: csv_core::Reader::new(),
            fields: vec![0; MAX_LINE_BYTES + 1],
            ends: vec![0; MAX_LINE_BYTES + 1],
            count: 0,
        })
    }

    pub(crate) fn error(&self, cause: impl ToString) -> LogError {
        LogError {
            line: self.line,
            cause: cause.to_string(),
        }
    }

    /// Moves to the next line that is neither blank nor a comment. False at the end.
    pub(crate) fn advance(&mut self) -> Result<bool, LogError> {
        while self.read_line()? {
            let is_filler = |byte: &u8| b" \t,;\"".contains(byte);
            // The space tells a comment from a spreadsheet's `#N/A`.
            if !self.text.iter().all(is_filler) && !self.text.starts_with(b"# ") {
                self.blank_allowance += BLANK_BYTES_PER_ROW;
                self.text.push(b'\n');
                return Ok(true);
            }
            let left = self.blank_allowance.checked_sub(self.text.len() + 1);
            self.blank_allowance = left.ok_or_else(|| {
                let limit = MAX_BLANK_BYTES >> 20;
                self.error(format!("more than {limit} MiB of blank lines and comments"))
            })?;
        }
        Ok(false)
    }

    fn read_line(&mut self) -> Result<bool, LogError> {
        self.text.clear();
        self.line += 1;
        loop {
            let bytes = match self.input.fill_buf() {
                Ok([]) => return Ok(!self.text.is_empty()),
                Ok(bytes) => bytes,
                Err(error) => return Err(self.error(format!("cannot be read: {error}"))),
            };
            if std::mem::take(&mut self.is_after_return) && bytes[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = bytes.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let len = end.unwrap_or(bytes.len());
            if self.text.len() + len > MAX_LINE_BYTES {
                return Err(self.error(format!("longer than the limit of {MAX_LINE_BYTES} bytes")));
            }
            self.text.extend_from_slice(&bytes[..len]);
            self.is_after_return = bytes.get(len) == Some(&b'\r');
            self.input.consume(len + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(true);
            }
        }
    }

    pub(crate) fn set_delimiter(&mut self, delimiter: u8) {
        self.parser = ReaderBuilder::new().delimiter(delimiter).build();
    }

    /// Splits the line into fields.
    pub(crate) fn split(&mut self) -> Result<(), LogError> {
        let (result, _, _, count) =
            self.parser
                .read_record(&self.text, &mut self.fields, &mut self.ends);
        self.count = count;
        match result {
            ReadRecordResult::Record => Ok(()),
            _ => Err(self.error("a quote is not closed")),
        }
    }

    /// The number of fields.
    pub(crate) fn len(&self) -> usize {
        self.count
    }

    /// A field without the space and quotes around it. Past the row's end it is empty.
    pub(crate) fn field(&self, index: usize) -> std::borrow::Cow<'_, str> {
        let Some(&end) = self.ends[..self.count].get(index) else {
            return "".into();
        };
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        String::from_utf8_lossy(match self.fields[start..end].trim_ascii() {
            // The parser leaves quotes that follow a space.
            [b'"', inner @ .., b'"'] => inner,
            field => field,
        })
    }
}
