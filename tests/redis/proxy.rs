//! A loopback proxy that makes Redis's replies late.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use crate::servers::Server;

type Delay = Box<dyn FnMut() -> Duration + Send>;

pub struct Proxy {
    pub url: String,
    delay: Arc<Mutex<Delay>>,
    sent: Arc<AtomicU64>,
}

impl Proxy {
    pub fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let proxy = Self { url, delay: Arc::new(Mutex::new(Box::new(|| Duration::ZERO))), sent: Arc::default() };
        let (port, delay, sent) = (server.port, proxy.delay.clone(), proxy.sent.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(redis) = TcpStream::connect(("127.0.0.1", port)) else { return };
                let (delay, sent) = (delay.clone(), sent.clone());
                relay(&client, &redis, move |size| {
                    sent.fetch_add(size as u64, Relaxed);
                    Duration::ZERO
                });
                relay(&redis, &client, move |_| delay.lock().unwrap()());
            }
        });
        proxy
    }

    /// From now on `delay` says how late each reply is. A reply never overtakes another.
    pub fn delay(&self, delay: impl FnMut() -> Duration + Send + 'static) {
        *self.delay.lock().unwrap() = Box::new(delay);
    }

    pub fn delay_next(&self, delay: Duration) {
        let mut delay = Some(delay);
        self.delay(move || delay.take().unwrap_or_default());
    }

    /// The bytes that Redis has been sent.
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }
}

fn relay(from: &TcpStream, to: &TcpStream, mut delay: impl FnMut(usize) -> Duration + Send + 'static) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    let (sender, chunks) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = [0; 65_536];
        while let Ok(size @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay(size), buffer[..size].to_vec()));
        }
    });
    std::thread::spawn(move || {
        for (due, chunk) in chunks {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&chunk);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
