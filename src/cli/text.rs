//! Numbers, times and other people's text, as a terminal shows them.

use std::time::Duration;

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
