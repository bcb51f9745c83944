//! The ratios to governor as a bar chart.

pub struct Bar {
    pub label: String,
    pub ratio: f64,
}

const ROW: usize = 22;
const LEFT: f64 = 270.0;
const WIDTH: f64 = 400.0;

pub fn bars(bars: &[Bar]) -> String {
    let scale = WIDTH / bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max);
    let (bottom, governor) = (40 + ROW * bars.len(), LEFT + scale);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 730 {}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>weirgate's checks a second on one thread, as a multiple of governor's</text>\n",
        bottom + 26
    );
    for (row, Bar { label, ratio }) in bars.iter().enumerate() {
        let (top, width) = (40 + ROW * row, ratio * scale);
        svg += &format!(
            "<text x='{}' y='{y}' text-anchor='end'>{label}</text>\
             <rect x='{LEFT}' y='{top}' width='{width:.0}' height='16' fill='#2a6f97'/>\
             <text x='{:.0}' y='{y}'>{ratio:.1}×</text>\n",
            LEFT - 8.0,
            LEFT + width + 6.0,
            y = top + 13,
        );
    }
    svg + &format!(
        "<path d='M{governor:.0} 36V{bottom}' stroke='#e07a1f' stroke-width='2'/>\
         <text x='{governor:.0}' y='{}' text-anchor='middle' fill='#b35c0e'>governor</text>\n</svg>\n",
        bottom + 15
    )
}
