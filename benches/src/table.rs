//! Results as Markdown.

use std::fmt;

use anyhow::Result;
use comfy_table::{CellAlignment, presets};

/// Figures by row and by contender. A NaN stands for one that does not exist.
pub(crate) struct Table {
    title: String,
    rows: Vec<String>,
    columns: Vec<Column>,
    notes: Vec<String>,
}

struct Column {
    name: String,
    figures: Vec<f64>,
    /// Else three digits, or a whole number.
    decimals: Option<usize>,
    is_peer: bool,
}

impl Table {
    pub(crate) fn new(title: &str, rows: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            title: title.into(),
            rows: rows.into_iter().map(Into::into).collect(),
            columns: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Adds a column that is no peer's. The first is the one that ratios are about.
    pub(crate) fn column(&mut self, name: &str, figures: impl IntoIterator<Item = f64>) {
        self.push(name, figures.into_iter().collect(), None, false);
    }

    /// Adds a peer's column, or says why there is none.
    pub(crate) fn peer(&mut self, name: &str, figures: Result<Vec<f64>>) {
        match figures {
            Ok(figures) => self.push(name, figures, None, true),
            Err(error) => self.note(format!("Skipped {name}: {error:#}")),
        }
    }

    fn push(&mut self, name: &str, figures: Vec<f64>, decimals: Option<usize>, is_peer: bool) {
        self.columns.push(Column {
            name: name.into(),
            figures,
            decimals,
            is_peer,
        });
    }

    /// Shows the columns so far with this many decimals.
    pub(crate) fn decimals(&mut self, decimals: usize) {
        (self.columns.iter_mut()).for_each(|column| column.decimals = Some(decimals));
    }

    /// Adds a column made from the first column's figure and the least of the peers'.
    pub(crate) fn compare(&mut self, name: &str, ratio: impl Fn(f64, f64) -> f64) {
        let peers = self.columns.iter().filter(|column| column.is_peer);
        if peers.clone().next().is_some() {
            let best = |row| (peers.clone()).fold(f64::NAN, |best, it| best.min(it.figures[row]));
            let ours = self.columns[0].figures.iter().enumerate();
            let ratios = ours.map(|(row, &ours)| ratio(ours, best(row))).collect();
            self.push(name, ratios, None, false);
        }
    }

    /// Adds how many times faster than the best peer the first column is.
    pub(crate) fn with_speedup(mut self) -> Self {
        self.compare("Best peer / usm", |ours, best| best / ours);
        self
    }

    pub(crate) fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }
}

/// Text that Markdown shows as it is, on one line.
pub(crate) fn text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '|' | '&' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

impl Column {
    fn cell(&self, row: usize) -> String {
        let figure = self.figures[row];
        let decimals = usize::from(figure < 100.0) + usize::from(figure < 10.0);
        match figure.is_finite() {
            true => format!("{figure:.0$}", self.decimals.unwrap_or(decimals)),
            false => String::new(),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "### {}\n", text(&self.title))?;
        if !self.columns.is_empty() {
            let mut table = comfy_table::Table::new();
            let names = self.columns.iter().map(|column| text(&column.name));
            table.load_preset(presets::ASCII_MARKDOWN);
            table.set_header([String::new()].into_iter().chain(names));
            for (row, name) in self.rows.iter().enumerate() {
                let cells = self.columns.iter().map(|column| column.cell(row));
                if cells.clone().any(|cell| !cell.is_empty()) {
                    table.add_row([text(name)].into_iter().chain(cells));
                }
            }
            for column in table.column_iter_mut().skip(1) {
                column.set_cell_alignment(CellAlignment::Right);
            }
            writeln!(f, "{table}")?;
            f.write_str(if self.notes.is_empty() { "" } else { "\n" })?;
        }
        (self.notes.iter()).try_for_each(|note| writeln!(f, "- {}", text(note)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_to_each_rows_best_peer_and_a_missing_one_is_named() {
        let mut table = Table::new("ns", ["a|b", "c"]);
        table.column("usm", [2.0, 10.0]);
        table.peer("x", Ok(vec![300.0, 50.0]));
        table.peer("y", Ok(vec![40.0, f64::NAN]));
        table.peer("z", Err(anyhow::anyhow!("not\nthere")));
        let text = table.with_speedup().to_string().replace(' ', "");
        assert!(text.contains("|a\\|b|2.00|300|40.0|20.0|"), "{text}");
        assert!(text.contains("|c|10.0|50.0||5.00|"), "{text}");
        assert!(text.ends_with("-Skippedz:notthere\n"), "{text}");
    }
}
