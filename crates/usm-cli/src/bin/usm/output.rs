//! What the commands print. Results go to standard output, and progress to a terminal only.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use comfy_table::{ContentArrangement, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Prints a result. A reader that has left, as `head` does, is not an error.
pub(crate) fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match writeln!(out, "{}", text.trim_end()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the result"),
    }
}

pub(crate) fn print_json(value: &serde_json::Value) -> Result<()> {
    print(&format!("{value:#}"))
}

/// Text from a driver, a file or the user, with anything that would steer a terminal spelled out.
pub(crate) fn plain(text: &str) -> String {
    let spell = |c| match c {
        '\\' | '\'' | '"' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(spell).collect()
}

/// Aligned columns of [`plain`] text, wrapped at 120 characters.
pub(crate) fn table<R: IntoIterator<Item: AsRef<str>>>(
    rows: impl IntoIterator<Item = R>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(120);
    for row in rows {
        table.add_row(row.into_iter().map(|cell| plain(cell.as_ref())));
    }
    table.trim_fmt() + "\n"
}

/// A bar that is cleared on drop, or without a length a spinner.
pub(crate) fn progress(len: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match len {
        Some(len) => (ProgressBar::new(len), "{bar:30} {percent:>3}% {wide_msg}"),
        None => (ProgressBar::no_length(), "{spinner} {elapsed} {wide_msg}"),
    };
    let style = ProgressStyle::with_template(template)?;
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_steer_the_terminal_or_add_a_row() {
        let text = table([["name", "Gerät \"1\"\u{1b}[2J\nfake\u{202e}"]]);
        assert_eq!(text, " name  Gerät \"1\"\\u{1b}[2J\\nfake\\u{202e}\n");
    }
}
