//! Live and reserved memory over the course of a log, as SVG.

use bytesize::ByteSize;

use crate::output::plain;

/// The most columns that are kept. One more, and neighbours merge.
const MAX_COLUMNS: u64 = 1024;
/// The edges of the drawing area.
const LEFT: f64 = 80.0;
const RIGHT: f64 = 930.0;
const TOP: f64 = 90.0;
const BOTTOM: f64 = 420.0;

/// The extremes over a run of rows, so that no peak is lost however long the log is.
#[derive(Clone, Copy)]
struct Column {
    least_live: u64,
    live: u64,
    reserved: u64,
}

impl Column {
    fn merge(self, other: Self) -> Self {
        Self {
            least_live: self.least_live.min(other.least_live),
            live: self.live.max(other.live),
            reserved: self.reserved.max(other.reserved),
        }
    }
}

#[derive(Default)]
pub(crate) struct Plot {
    columns: Vec<Column>,
    /// A column covers 2^`shift` rows.
    shift: u32,
    rows: u64,
    /// Live and reserved bytes after the last row.
    last: (u64, u64),
}

impl Plot {
    /// Notes the state after a row. Rows count from 1, and those left out changed nothing.
    pub(crate) fn add(&mut self, row: u64, live: u64, reserved: u64) {
        while self.rows < row {
            if self.rows + 1 == row {
                self.last = (live, reserved);
            }
            if self.rows >> self.shift == MAX_COLUMNS {
                let pairs = self.columns.as_chunks().0.iter();
                self.columns = pairs.map(|&[a, b]| a.merge(b)).collect();
                self.shift += 1;
            }
            let now = Column {
                least_live: self.last.0,
                live: self.last.0,
                reserved: self.last.1,
            };
            match self.columns.get_mut((self.rows >> self.shift) as usize) {
                Some(column) => *column = column.merge(now),
                None => self.columns.push(now),
            }
            self.rows += 1;
        }
    }

    pub(crate) fn svg(&self, title: &str, subtitle: &str) -> String {
        let peak = self.columns.iter().copied().reduce(Column::merge);
        let (live, reserved) = peak.map_or((0, 0), |peak| (peak.live, peak.reserved));
        let byte_step = reserved.div_ceil(8).next_power_of_two();
        let top = (reserved / byte_step + 1) * byte_step;
        let x = |row: u64| LEFT + (RIGHT - LEFT) * row as f64 / self.rows.max(1) as f64;
        let y = |bytes: u64| BOTTOM - (BOTTOM - TOP) * bytes as f64 / top as f64;
        let area = |colour: &str, height: fn(&Column) -> u64| {
            let steps = self.columns.iter().zip(1..).map(|(column, end)| {
                let end = (end << self.shift).min(self.rows);
                format!("V{:.1}H{:.1}", y(height(column)), x(end))
            });
            let steps: String = steps.collect();
            format!(r#"<path fill="{colour}" d="M{LEFT} {BOTTOM}{steps}V{BOTTOM}Z"/>"#)
        };
        let label = |x: f64, y: f64, anchor: &str, size: u32, text: &str| {
            let text = plain(text).replace('&', "&amp;").replace('<', "&lt;");
            let text = text.replace('>', "&gt;");
            format!(
                r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" font-size="{size}">{text}</text>"#
            )
        };
        let rectangle = |x: f64, y: f64, width: f64, height: f64, colour: &str| {
            format!(
                r#"<rect x="{x:.1}" y="{y:.1}" width="{width}" height="{height}" fill="{colour}"/>"#
            )
        };

        let mut parts = vec![
            rectangle(0.0, 0.0, 960.0, 480.0, "#ffffff"),
            label(LEFT, 28.0, "start", 18, title),
            label(LEFT, 48.0, "start", 13, subtitle),
            label((LEFT + RIGHT) / 2.0, 466.0, "middle", 13, "rows of the log"),
        ];
        for bytes in (0..=top / byte_step).map(|tick| tick * byte_step) {
            let text = ByteSize(bytes).to_string();
            parts.push(rectangle(LEFT, y(bytes), RIGHT - LEFT, 1.0, "#dddddd"));
            parts.push(label(LEFT - 8.0, y(bytes) + 4.0, "end", 12, &text));
        }
        let row_step = round_step(self.rows);
        for row in (0..=self.rows / row_step).map(|tick| tick * row_step) {
            parts.push(rectangle(x(row), BOTTOM, 1.0, 5.0, "#555555"));
            parts.push(label(x(row), BOTTOM + 20.0, "middle", 12, &row.to_string()));
        }
        let mut layer = |index: f64, colour, legend: &str, height| {
            let at = LEFT + 220.0 * index;
            parts.push(area(colour, height));
            parts.push(rectangle(at, 63.0, 12.0, 12.0, colour));
            parts.push(label(at + 18.0, 74.0, "start", 13, legend));
        };
        let [reserved, live] = [reserved, live].map(ByteSize);
        layer(0.0, "#f3c78b", &format!("reserved, peak {reserved}"), |c| {
            c.reserved
        });
        layer(1.0, "#4f8fc4", &format!("live, peak {live}"), |c| c.live);
        if self.shift > 0 {
            let legend = format!("least live in {} rows", 1u64 << self.shift);
            layer(2.0, "#1f5585", &legend, |c| c.least_live);
        }
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"960\" height=\"480\" \
             viewBox=\"0 0 960 480\" font-family=\"sans-serif\">\n{}\n</svg>\n",
            parts.join("\n")
        )
    }
}

/// The least of 1, 2, 5, 10, 20, ... that divides `span` into fewer than nine steps.
fn round_step(span: u64) -> u64 {
    let mut steps = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    steps.find(|step| span / step < 9).unwrap_or(span)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_peak_in_bounded_memory() {
        let mut plot = Plot::default();
        for row in 1..=300_000 {
            plot.add(row, if row == 123_457 { 3 << 20 } else { 1 }, 4 << 20);
            assert!(plot.columns.len() as u64 <= MAX_COLUMNS);
        }
        assert!(plot.svg("", "").contains("live, peak 3.0 MiB"));
    }

    #[test]
    fn no_character_of_a_name_is_markup() {
        let name = String::from_iter('\0'..='\u{10001}');
        let tags = |svg: &str| svg.matches(['<', '>', '\n']).count();
        let svg = Plot::default().svg(&name, &name);
        assert_eq!(tags(&svg), tags(&Plot::default().svg("", "")));
        assert_eq!(
            svg.matches('&').count(),
            2 * ["&amp;", "&lt;", "&gt;"].len()
        );
        let is_xml = |c| matches!(c, '\n' | ' '..='\u{fffd}' | '\u{10000}'..);
        assert!(svg.chars().all(is_xml));
    }
}
