//! Writes `examples/access.log`: an invented hour at a small shop, in combined log format.
//!
//! ```sh
//! cargo run --example make_log > examples/access.log
//! ```

use std::io::{self, BufWriter, Write};

use fastrand::Rng;

const HOUR: u32 = 3600;
const BROWSERS: [&str; 3] = [
    "Mozilla/5.0 (X11; Linux x86_64) Firefox/146.0",
    "Mozilla/5.0 (Windows NT 10.0) Chrome/143.0",
    "Mozilla/5.0 (iPhone) Safari/604.1",
];

struct Shop {
    random: Rng,
    /// Each line, with the second at which its response was complete.
    lines: Vec<(u32, String)>,
}

impl Shop {
    fn log(&mut self, second: u32, client: &str, request: &str, status: u16, agent: &str) {
        if second >= HOUR {
            return;
        }
        let time = format!("10/Mar/2026:09:{:02}:{:02} +0000", second / 60, second % 60);
        let size = self.random.u32(200..if status == 200 { 30_000 } else { 600 });
        let line = format!(r#"{client} - - [{time}] "{request} HTTP/1.1" {status} {size} "-" "{agent}""#);
        // Apache stamps a request when it arrives and logs it when it is done.
        self.lines.push((second + self.random.u32(..3), line));
    }

    /// Someone who reads a few pages, `pause` seconds apart at most.
    fn visitor(&mut self, client: &str, mut second: u32, pages: u32, pause: u32) {
        let agent = BROWSERS[self.random.usize(..BROWSERS.len())];
        for page in 0..pages {
            let request = match self.random.u32(..10) {
                _ if page == 0 => "GET /".into(),
                0 => "POST /login".into(),
                1 => "POST /cart".into(),
                2 | 3 => format!("GET /products?page={}", self.random.u32(1..9)),
                _ => format!("GET /products/{}", self.random.u32(100..400)),
            };
            self.log(second, client, &request, 200, agent);
            second += self.random.u32(pause / 6..=pause);
        }
    }
}

fn main() -> io::Result<()> {
    let mut shop = Shop { random: Rng::with_seed(2026), lines: Vec::new() };

    for visitor in 10..170 {
        let network = ["192.0.2", "198.51.100"][visitor % 2];
        let (start, pages) = (shop.random.u32(..HOUR), shop.random.u32(2..13));
        shop.visitor(&format!("{network}.{visitor}"), start, pages, 40);
    }
    // One real customer opens a row of tabs.
    shop.visitor("198.51.100.204", 7 * 60, 9, 2);

    for second in (0..HOUR).step_by(30) {
        shop.log(second, "192.0.2.2", "GET /healthz", 200, "uptime-probe/1.0");
    }

    // A password guesser that speeds up for twelve minutes, and returns briefly.
    for (minutes, first_rate, rise) in [(18..30, 12, 4), (33..36, 28, 0)] {
        for (index, minute) in (0..).zip(minutes) {
            for _ in 0..first_rate + rise * index + shop.random.u32(..6) {
                let second = minute * 60 + shop.random.u32(..60);
                shop.log(second, "203.0.113.66", "POST /login", 401, "curl/8.5.0");
            }
        }
    }

    // A scraper that takes a new address of its IPv6 network for every request.
    for product in 0..110 {
        let client = format!("2001:db8:7:1::{:x}", shop.random.u16(1..));
        let request = format!("GET /products/{}", 100 + product);
        shop.log(47 * 60 + 20 + product * 2, &client, &request, 200, BROWSERS[1]);
    }

    shop.lines.sort_by_key(|(done, _)| *done);
    let mut out = BufWriter::new(io::stdout().lock());
    for (_, line) in &shop.lines {
        writeln!(out, "{line}")?;
    }
    out.flush()
}
