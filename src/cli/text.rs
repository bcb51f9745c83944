//! Numbers, times and other people's text, as a terminal shows them.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use serde_json::ser::Formatter;

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 client`, `2,000 clients`.
pub fn counted(number: u64, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", grouped(number))
}

/// To one decimal place. Only none is 0.0% and only all is 100.0%.
pub fn percent(part: u64, whole: u64) -> String {
    // Ties go to the even side, so that two shares of one whole add up.
    let share = (1000.0 * part as f64 / whole.max(1) as f64).round_ties_even() / 10.0;
    match share {
        0.0 if part > 0 => "<0.1%".into(),
        100.0 if part < whole => ">99.9%".into(),
        _ => format!("{share:.1}%"),
    }
}

/// In the largest unit that fits, to one decimal place where that says something: `1.5 min`.
pub fn duration(time: Duration) -> String {
    const UNITS: [(f64, &str); 7] =
        [(86_400e9, "d"), (3600e9, "h"), (60e9, "min"), (1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1.0, "ns")];
    let nanos = time.as_nanos() as f64;
    let (size, unit) = UNITS.into_iter().find(|u| nanos >= u.0).unwrap_or(UNITS[3]);
    format!("{} {unit}", (nanos / size * 10.0).round() / 10.0)
}

/// At most `width` characters, none of which can steer a terminal.
pub fn printable(bytes: &[u8], width: usize) -> String {
    let mut text = String::new();
    for (index, c) in String::from_utf8_lossy(bytes).chars().enumerate() {
        match c {
            _ if index == width => return text + "…",
            '"' | '\'' | '\\' => text.push(c),
            _ => text.extend(c.escape_debug()),
        }
    }
    text
}

/// Writes `value` as one line of JSON that cannot steer a terminal either.
pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, EscapeControls))?;
    out.write_all(b"\n")
}

/// Beyond what JSON demands, escapes DEL, the C1 controls, line separators and the marks of text direction.
struct EscapeControls;

impl Formatter for EscapeControls {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, mut text: &str) -> io::Result<()> {
        let is_control = |c| matches!(c, '\u{7f}'..='\u{9f}' | '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        while let Some((at, control)) = text.char_indices().find(|&(_, c)| is_control(c)) {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(control))?;
            text = &text[at + control.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}

/// A paragraph that starts with `Note:`, broken at spaces to fit a terminal. Its own line breaks stay.
pub fn note(text: &str) -> String {
    const WIDTH: usize = 100;
    let mut wrapped = String::new();
    for line in format!("Note: {text}").lines() {
        let mut column = 0;
        for word in line.split_inclusive(' ') {
            if column > 0 && column + word.trim_end().chars().count() > WIDTH {
                wrapped.replace_range(wrapped.len() - 1.., "\n");
                column = 0;
            }
            wrapped += word;
            column += word.chars().count();
        }
        wrapped.push('\n');
    }
    wrapped
}

/// Indented columns. Those whose index is in `left` are text; the others align to the right.
pub fn table<const N: usize>(rows: &[[String; N]], left: &[usize]) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| row[column].chars().count());
        cells.max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in rows {
        let mut line = String::new();
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            line += &match width {
                0 => continue,
                _ if left.contains(&column) => format!("  {cell:<width$}"),
                _ => format!("  {cell:>width$}"),
            };
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_as_people_write_them() {
        assert_eq!(grouped(999), "999");
        assert_eq!(grouped(1_002_030), "1,002,030");
        assert_eq!(duration(Duration::from_secs(90)), "1.5 min");
        assert_eq!(duration(Duration::ZERO), "0 s");
    }

    #[test]
    fn a_rounded_share_never_hides_a_denial() {
        let shares = [0, 1, 2500, 9999, 10_000].map(|part| percent(part, 10_000));
        assert_eq!(shares, ["0.0%", "<0.1%", "25.0%", ">99.9%", "100.0%"]);
    }
}
