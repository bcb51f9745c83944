//! The ratios to both governors as a bar chart.

const ROW: usize = 26;
const LEFT: f64 = 330.0;
const WIDTH: f64 = 380.0;

/// Each governor's name and colour, in the order of their bars.
const RIVALS: [(&str, &str); 2] = [("governor as it comes", "#a9c5d6"), ("governor with aHash", "#2a6f97")];

/// The name and the two ratios of a one-thread row of the main table.
fn row(line: &str) -> Option<(String, [f64; 2])> {
    let cells: Vec<_> = line.split('|').map(str::trim).collect();
    let ["", work, "1", _, _, default, _, with_ahash, ""] = cells[..] else { return None };
    Some((work.replace('`', ""), [default.parse().ok()?, with_ahash.parse().ok()?]))
}

/// Draws the rows that `page` has, so that the chart and the table cannot disagree.
pub fn bars(page: &str) -> String {
    let rows: Vec<_> = page.lines().filter_map(row).collect();
    let scale = WIDTH / rows.iter().flat_map(|(_, ratios)| *ratios).fold(1.0, f64::max);
    let (bottom, even) = (60 + ROW * rows.len(), LEFT + scale);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 {}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='22' font-size='14' font-weight='bold'>How many times as fast weirgate is, on one thread</text>\n",
        bottom + 26
    );
    for (at, (name, colour)) in RIVALS.iter().enumerate() {
        let left = LEFT + 170.0 * at as f64;
        svg += &format!("<rect x='{left}' y='35' width='11' height='11' fill='{colour}'/>");
        svg += &format!("<text x='{}' y='45'>{name}</text>\n", left + 16.0);
    }
    for (at, (work, ratios)) in rows.iter().enumerate() {
        let top = 60 + ROW * at;
        svg += &format!("<text x='{}' y='{}' text-anchor='end'>{work}</text>", LEFT - 8.0, top + 15);
        for ((ratio, (_, colour)), top) in ratios.iter().zip(RIVALS).zip([top, top + 11]) {
            let (width, y) = (ratio * scale, top + 9);
            svg += &format!("<rect x='{LEFT}' y='{top}' width='{width:.0}' height='11' fill='{colour}'/>");
            svg += &format!("<text x='{:.0}' y='{y}' font-size='10'>{ratio:.1}</text>", (LEFT + width).max(even) + 5.0);
        }
        svg.push('\n');
    }
    svg + &format!(
        "<path d='M{even:.0} 56V{bottom}' stroke='#e07a1f' stroke-width='1.5'/>\
         <text x='{even:.0}' y='{}' text-anchor='middle' fill='#b35c0e'>as fast</text>\n</svg>\n",
        bottom + 15
    )
}
