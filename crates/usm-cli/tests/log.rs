//! Reading logs: their oddities, their spellings, their faults and the limits.

use std::collections::HashMap;
use std::io::{Read, Write};

use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use usm_cli::log::{Event, Log, LogError, MAX_STREAMS, Summary};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const SAMPLE: &str = include_str!("sample.csv");

fn read(input: impl Read) -> Result<(Vec<Event>, Summary), LogError> {
    let mut log = Log::new(input)?;
    let events = std::iter::from_fn(|| log.next_event().transpose());
    Ok((events.collect::<Result<_, _>>()?, log.summary()))
}

fn refusal(input: impl Read) -> String {
    read(input).expect_err("the log is refused").to_string()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    let written = encoder.write_all(bytes).and_then(|()| encoder.finish());
    written.expect("a vector takes any bytes")
}

fn each_line(change: impl Fn(&str) -> String) -> Vec<u8> {
    SAMPLE.lines().map(change).collect::<String>().into()
}

#[test]
fn oddities_are_counted_and_skipped() {
    let (events, summary) = read(SAMPLE.as_bytes()).unwrap();
    let expected = Summary {
        events: 11,
        allocations: 4,
        frees: 3,
        empty_rows: 2,
        failed_allocations: 1,
        unknown_frees: 1,
        streams: 2,
        live_blocks: 1,
        live_bytes: 3,
        peak_live_bytes: 5_001_003,
    };
    assert_eq!(summary, expected);
    assert_eq!(events[3], Event::Free { slot: 0, stream: 1 });
}

#[test]
fn other_spellings_give_the_same_events() {
    let (head, tail) = SAMPLE.as_bytes().split_at(100);
    let utf16 = [0xfeff].into_iter().chain(SAMPLE.encode_utf16());
    let variants = [
        gzip(SAMPLE.as_bytes()),
        [gzip(head), gzip(tail)].concat(),
        utf16.flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{SAMPLE}").into(),
        format!("Run 7, \"final\n\n{SAMPLE}# the end").into(),
        SAMPLE.trim_end().into(),
        SAMPLE.to_uppercase().into(),
        SAMPLE.replace('\n', "\r\n").into(),
        SAMPLE.replace('\n', "\r").into(),
        SAMPLE.replace('\n', "\n\n,,,,,\n").into(),
        SAMPLE.replace('\n', ",,\n").into(),
        SAMPLE.replace(',', ";").into(),
        SAMPLE.replace(',', "\t").into(),
        SAMPLE.replace(',', " , ").into(),
        SAMPLE.replace(",1000,", ",1000.0,").into(),
        each_line(|line| format!("\"{}\"\n", line.replace(',', "\",\""))),
        each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n"),
        each_line(|line| format!("\"a, b\",{line}\n")),
    ];
    let expected = read(SAMPLE.as_bytes()).unwrap();
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(read(&variant[..]).unwrap(), expected, "variant {index}");
    }
}

#[test]
fn a_broken_row_is_an_error_with_its_line() {
    let faults = [
        ("1,t,allocate,0x20,1.5E+08,0", "Size is \"1.5E+08\""),
        ("1,t,allocate,0x20,1.000,0", "Size is \"1.000\""),
        ("1,t,allocate,0x20,-1,0", "Size is \"-1\""),
        ("1,t,allocate,0x20,1,024,0", "7 fields"),
        ("#N/A,t,allocate,0x20,#N/A,0", "Size is \"#N/A\""),
        ("1,t,allocate,0x20,10", "5 fields"),
        ("1,t,allocate,,10,0", "Pointer is \"\""),
        ("1,t,allocate,0x20,10,main", "Stream is \"main\""),
        ("1,t,\u{1b}grow,0x20,10,0", "Action is \"\\u{1b}grow\""),
        ("1,t,\"allocate,0x20,10,0", "a quote is not closed"),
        ("1,t,allocate,0x10,10,0", "not been freed since line 3"),
        ("1,t,allocate,0x20,18446744073709551615,0", "1 PiB"),
    ];
    for (row, cause) in faults {
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("{HEADER}\n1,t,allocate,0x10,8,0\n\n\n{row}\n1,t,free,0x10,8,0\n");
            let error = refusal(text.replace('\n', ending).as_bytes());
            assert!(error.starts_with("line 6: "), "{error}");
            assert!(error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_missing_header_or_column_is_named() {
    assert!(refusal(&b""[..]).contains("expected the header"));
    assert!(refusal(&SAMPLE.as_bytes()[HEADER.len()..]).starts_with("line 1: expected"));
    assert!(refusal(&b"Action,Pointer,Stream"[..]).contains("0 columns named Size"));
    assert!(refusal(&b"Action,Pointer,Size,size,Stream"[..]).contains("2 columns named Size"));
}

#[test]
fn a_cut_gzip_file_is_an_error() {
    let packed = gzip(SAMPLE.as_bytes());
    assert!(refusal(&packed[..packed.len() - 4]).contains("cannot be read"));
}

/// Gzip members without end.
struct Bomb(std::iter::Cycle<std::vec::IntoIter<u8>>);

impl Read for Bomb {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        buffer.fill_with(|| self.0.next().unwrap_or_default());
        Ok(buffer.len())
    }
}

#[test]
fn endless_gzip_is_refused() {
    let header = gzip(HEADER.as_bytes());
    let row = format!("1,{},free,(nil),0,0\n", "0".repeat(1000));
    let bombs = [
        ("\0", "4096 bytes"),
        ("          \n", "blank lines"),
        (&row, "200 times its size"),
    ];
    for (filler, cause) in bombs {
        let member = gzip(filler.repeat((1 << 20) / filler.len()).as_bytes());
        let error = refusal(header.as_slice().chain(Bomb(member.into_iter().cycle())));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn too_many_streams_are_refused() {
    let rows = (0..=MAX_STREAMS).map(|n| format!("1,t,allocate,{},8,{n}\n", n + 1));
    let text = HEADER.to_owned() + &rows.collect::<String>();
    let expected = "line 1026: more than the limit of 1024 streams";
    assert_eq!(refusal(text.as_bytes()), expected);
}

/// Checks that a log is refused in plain text, or else gives events that a replay can trust.
fn is_refused_or_sound(bytes: &[u8]) {
    let (events, summary) = match read(bytes) {
        Ok(read) => read,
        Err(error) => return assert!(!error.cause.contains(char::is_control), "{error:?}"),
    };
    let mut live = HashMap::new();
    for event in events {
        let (Event::Allocate { slot, stream, .. } | Event::Free { slot, stream }) = event;
        assert!(stream < summary.streams && (slot as u64) < summary.allocations);
        match event {
            Event::Allocate { bytes, .. } => {
                assert!(bytes > 0 && live.insert(slot, bytes as u64).is_none());
            }
            Event::Free { .. } => assert!(live.remove(&slot).is_some()),
        }
    }
    assert_eq!(summary.live_blocks, live.len());
    assert_eq!(summary.live_bytes, live.values().sum());
    let skipped = summary.empty_rows + summary.failed_allocations + summary.unknown_frees;
    assert_eq!(
        summary.events,
        summary.allocations + summary.frees + skipped
    );
}

/// Bytes that mean something to the reader, or any at all.
fn insertion() -> impl Strategy<Value = Vec<u8>> {
    let words = r#"[0-9]{1,21}|[,;"\t\r\n #]|0x|\(nil\)|free|allocate|\x{FEFF}"#;
    prop_oneof![4 => words.prop_map(String::into_bytes), 1 => prop::collection::vec(any::<u8>(), 0..4)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_log_is_refused_or_sound(
        edits in prop::collection::vec((any::<Index>(), 0..4_usize, insertion()), 1..4),
        is_packed in prop::bool::weighted(0.2),
    ) {
        let mut bytes = if is_packed { gzip(SAMPLE.as_bytes()) } else { SAMPLE.into() };
        for (at, cut, insertion) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..(at + cut).min(bytes.len()), insertion);
        }
        is_refused_or_sound(&bytes);
    }
}
