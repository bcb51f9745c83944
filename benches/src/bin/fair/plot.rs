//! Percentages under a plain rule and a fair one, as a bar chart.

const ROW: usize = 28;
const LEFT: f64 = 340.0;
const SCALE: f64 = 3.3;
const RULES: [(&str, &str); 2] = [("plain", "#e07a1f"), ("fair", "#2a6f97")];

pub fn bars(title: &str, rows: &[(String, [f64; 2])]) -> String {
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 730 {}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='22' font-size='14' font-weight='bold'>{title}</text>\n",
        62 + ROW * rows.len()
    );
    for ((rule, colour), x) in RULES.into_iter().zip([LEFT, LEFT + 70.0]) {
        svg += &format!("<text x='{x}' y='44' fill='{colour}' font-weight='bold'>■ {rule}</text>\n");
    }
    for (row, (label, percentages)) in rows.iter().enumerate() {
        let top = 54 + ROW * row;
        svg += &format!("<text x='{}' y='{}' text-anchor='end'>{label}</text>", LEFT - 8.0, top + 15);
        for ((percent, (_, colour)), top) in percentages.iter().zip(RULES).zip([top, top + 12]) {
            let width = percent * SCALE;
            svg += &format!(
                "<rect x='{LEFT}' y='{top}' width='{width:.0}' height='11' fill='{colour}'/>\
                 <text x='{:.0}' y='{}' font-size='11'>{percent:.0}%</text>",
                LEFT + width + 5.0,
                top + 10,
            );
        }
        svg.push('\n');
    }
    svg + "</svg>\n"
}
